#pragma once

#include "judge/ops/tiles.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard {

/// What a quick pass over a large call has found. Results that it has in neither need the formula.
struct Screened {
  /// Of those that plainly pass.
  std::map<std::string, Mismatch> passed = {};
  /// The `sizes_of` results that are small beside the work: sums over the rows, and attention's.
  std::map<std::string, Fields> sizes = {};
  /// For those of them that are understated.
  std::map<std::string, double> least_resolutions = {};
};

/// The dtype in which a result is judged.
using DTypeOf = std::function<DType(const std::string&)>;

[[nodiscard]] Screened screen(const Op& op, OpCall call, const NamedTensors& kernel,
                              const NamedTensors& ours, const DTypeOf& dtype_of);

/// The same without running the op, which is half of the work on a matrix product.
[[nodiscard]] bool plainly_passes(const Op& op, OpCall call, const Tensor& out);

}  // namespace goldshard
