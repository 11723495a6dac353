#pragma once

#include <optional>

#include <goldshard/nn/quantized_linear.hpp>
#include <goldshard/parallel/linear.hpp>

// The two sharded linear layers on quantized weights: MLX's QuantizedAllToShardedLinear and
// QuantizedShardedToAllLinear. A shard is a slice of the dense layer's codes.
namespace goldshard {

/// A `ColumnParallelLinear` that keeps its rows of a quantized weight.
class QuantizedColumnParallelLinear {
 public:
  QuantizedColumnParallelLinear(const QuantizedLinear& dense, const Group& group,
                                const ColumnOptions& options = {});

  [[nodiscard]] Variable operator()(const Variable& x) const;

  [[nodiscard]] const QuantizedLinear& local() const { return local_; }

 private:
  Group group_;
  Slice part_;
  QuantizedLinear local_;
  std::optional<LowPrecision> precision_;
  std::optional<Tensor> dense_order_;  // Where each output feature lies after a gather.
};

/// A `RowParallelLinear` that keeps its columns of a quantized weight.
///
/// Quantization groups stay whole: an even split that would cut one is an InputError, and a
/// balanced split deals out whole groups. Give the column layer before it the same `Sharding`,
/// with the group size as its `unit`.
class QuantizedRowParallelLinear {
 public:
  QuantizedRowParallelLinear(const QuantizedLinear& dense, const Group& group,
                             const RowOptions& options = {});

  [[nodiscard]] Variable operator()(const Variable& x) const;

  [[nodiscard]] const QuantizedLinear& local() const { return local_; }

 private:
  Group group_;
  Slice part_;
  QuantizedLinear local_;
  RowOptions options_;
};

}  // namespace goldshard
