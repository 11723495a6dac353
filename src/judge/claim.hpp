#pragma once

#include "judge/output_judge.hpp"

namespace goldshard {

/// One result, and a formula for it that the table does not have.
struct Claim {
  std::string name;
  Tensor theirs;
  /// It has been stored. A NaN there stands for anything.
  Bounded expected;
  /// The least that the result must be stored in.
  DType dtype;
  /// As `is_zero_to_rounding` takes them.
  std::optional<Tensor> reference = {};
  std::optional<Tensor> uncancelled = {};
  /// The cause that `expected` grants unasked, if any.
  std::string granted = {};
  /// What it held before an op in place.
  std::optional<Tensor> before = {};
};

[[nodiscard]] OutputVerdict judge(const Claim& claim);

}  // namespace goldshard
