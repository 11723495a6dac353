#pragma once

#include <optional>

#include <goldshard/comm/group.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/parallel/linear_format.hpp>
#include <goldshard/parallel/sharding.hpp>

// Megatron's two sharded linear layers. MLX calls them all-to-sharded and sharded-to-all.
// A column layer and then a row layer need one all-reduce forward and one backward.
namespace goldshard {

struct ColumnOptions {
  /// How a dense layer's output features are cut.
  Sharding sharding = {};
  /// Return all output features, in the dense order, instead of this rank's.
  bool gather_output = false;
  std::optional<LowPrecision> precision = {};
};

/// Each rank holds and computes some of the output features, from the whole input.
///
/// Under sequence parallelism, pass it `gather_from_region(x, group, sequence_axis)`. Gather once
/// for all the layers that share an input, so that its gradient stays one sum.
class ColumnParallelLinear {
 public:
  /// Keeps this rank's shard of `dense`.
  ColumnParallelLinear(const Linear& dense, const Group& group, const ColumnOptions& options = {});
  /// From a layer whose weight and bias are this rank's shards already.
  [[nodiscard]] static ColumnParallelLinear from_shards(Linear local, const Group& group,
                                                        const ColumnOptions& options = {});

  [[nodiscard]] Variable operator()(const Variable& x) const;

  [[nodiscard]] const Linear& local() const { return local_; }
  [[nodiscard]] Parameters parameters() const { return local_.parameters(); }

 private:
  ColumnParallelLinear(Group group, Linear local, const ColumnOptions& options);

  Group group_;
  Linear local_;
  std::optional<LowPrecision> precision_;
  std::optional<Tensor> dense_order_;  // Where each output feature lies after a gather.
};

/// What a `RowParallelLinear` is given.
enum class RowInput {
  split,  ///< This rank's input features, as a column layer returns them.
  whole,  ///< All of them.
};

struct RowOptions {
  /// How a dense layer's input features are cut. They cannot be fused.
  Sharding sharding = {};
  RowInput input = RowInput::split;
  /// For sequence parallelism: return only this rank's balanced share of this axis.
  std::optional<int> sequence_axis = {};
  std::optional<LowPrecision> precision = {};
};

/// Each rank holds some of the input features. Their products and the bias, which all ranks hold
/// and which counts once, are one sum across the group.
class RowParallelLinear {
 public:
  /// Keeps this rank's shard of `dense`.
  RowParallelLinear(const Linear& dense, const Group& group, const RowOptions& options = {});
  /// From a layer whose weight is this rank's shard already, and whose bias is whole.
  [[nodiscard]] static RowParallelLinear from_shards(Linear local, const Group& group,
                                                     const RowOptions& options = {});

  [[nodiscard]] Variable operator()(const Variable& x) const;

  [[nodiscard]] const Linear& local() const { return local_; }
  [[nodiscard]] Parameters parameters() const { return local_.parameters(); }

 private:
  RowParallelLinear(Group group, Linear local, RowOptions options);

  Group group_;
  Linear local_;
  RowOptions options_;
};

}  // namespace goldshard
