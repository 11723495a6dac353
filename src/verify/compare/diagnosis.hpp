#pragma once

#include <string>

#include "verify/compare/dump.hpp"
#include "verify/compare/hypotheses.hpp"
#include "verify/compare/patterns.hpp"

namespace goldshard {

struct Diagnosis {
  std::string cause;
  /// A sentence or two, with the evidence.
  std::string explanation;
};

[[nodiscard]] replay::Share share_of(const Dump& dump, const Layout& layout, int rank);

/// Tests one hypothesis after another, the most specific first. The cause is "unknown" unless one
/// of them accounts for the dumped values to within rounding.
[[nodiscard]] Diagnosis diagnose(const Suspect& suspect, const Hypotheses& hypotheses,
                                 const GoldenFolder& golden, const Dump& dump);

}  // namespace goldshard
