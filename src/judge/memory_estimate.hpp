#pragma once

#include "judge/ops/op.hpp"

namespace goldshard {

/// What the program holds before it has read anything.
inline constexpr double program_bytes = 8 << 20;

/// In f64, since a product of two inputs' sizes may not fit an integer.
[[nodiscard]] inline double elements(const Shape& shape) {
  double count = 1;
  for (const std::int64_t size : shape) count *= static_cast<double>(size);
  return count;
}

/// How many of attention's scores its formula works on at once, on all threads. It holds about 650
/// bytes for each.
[[nodiscard]] double scores_at_once(double heads, double queries, double keys);

enum class OpWork { run, judge };

/// The peak memory of `op`, in bytes, from shapes alone.
[[nodiscard]] double estimate_op(const Op& op, const TensorSource& inputs,
                                 const OpSettings& settings, OpWork work);

}  // namespace goldshard
