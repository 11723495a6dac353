#pragma once

#include <span>

#include "judge/diagnosis/patterns.hpp"
#include "judge/ops/op.hpp"

namespace goldshard {

/// A mistake, as it would show in one tensor.
struct Candidate {
  Mistake mistake;
  /// What the rank of that evidence would hold, if the mistake gives this tensor at all. The second
  /// argument is the value to try, for a mistake whose cause is `epsilon`.
  std::function<std::optional<Tensor>(const Evidence&, std::optional<double>)> outcome;
};

/// The telltale mistake that these values are just like. If they had passed, they now fail.
[[nodiscard]] std::optional<Diagnosis> find_telltale(Evidence& evidence,
                                                     std::span<const Candidate> candidates,
                                                     DType dtype);

/// The cause is "unknown" unless one accounts for the values to within rounding. `constants` are
/// the factors that would mean something.
[[nodiscard]] Diagnosis diagnose(Suspect suspect, std::span<const Candidate> candidates,
                                 std::span<const Constant> constants);

}  // namespace goldshard
