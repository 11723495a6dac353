#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/nn/functions.hpp>

#include "train/trace.hpp"

namespace goldshard {

class KvCache;

/// Which features, of how many, a rank holds of an activation.
struct Features {
  std::int64_t total;
  std::vector<Range> held;
};

/// One forward pass over one rank's micro-batch: its tokens, where they lie in the global batch,
/// and what to record.
struct Pass {
  /// [samples, T]
  Tensor input_ids;
  std::int64_t global_batch;
  Range samples;
  /// The positions that this rank holds between blocks: under sequence parallelism, its share.
  Range positions;

  double dropout_probability = 0;
  std::uint64_t seed = 0;
  std::int64_t step = 0;

  /// Null if nothing is to be recorded.
  Trace* trace = nullptr;
  /// Recorded gradients are divided by this.
  double loss_scale = 1;

  /// Set when decoding: `input_ids` then go on from the `first_position` tokens that it has seen.
  KvCache* cache = nullptr;
  std::int64_t first_position = 0;

  [[nodiscard]] std::int64_t length() const { return input_ids.size(1); }

  /// The place of an activation [B, T, width] between blocks.
  [[nodiscard]] Slice outside_region(std::int64_t width) const;
  /// The place of one inside a tensor-parallel region, which has all positions and some features.
  [[nodiscard]] Slice inside_region(const Features& features) const;

  /// Records `x` as `name`, and later its gradient as `name`.grad, in the shape of `place`.
  /// Returns `x`.
  Variable record(const std::string& name, const Variable& x, const Slice& place) const;
  Variable record(const std::string& name, const Variable& x) const {
    return record(name, x, outside_region(x.shape().back()));
  }

  /// The dropout of `module` on a tensor at `place`. Records its mask.
  [[nodiscard]] DropoutOptions dropout_of(const std::string& module, const Slice& place) const;
  [[nodiscard]] Variable dropout(const std::string& module, const Variable& x) const {
    return goldshard::dropout(x, dropout_of(module, outside_region(x.shape().back())));
  }
};

}  // namespace goldshard
