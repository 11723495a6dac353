#pragma once

#include <string>

#include "compare/dump.hpp"
#include "compare/hypotheses.hpp"
#include "judge/diagnosis/patterns.hpp"

namespace goldshard {

[[nodiscard]] replay::Share share_of(const Dump& dump, const Layout& layout, int rank);

/// Tests one hypothesis after another, the most specific first. The cause is "unknown" unless one
/// of them accounts for the dumped values to within rounding.
[[nodiscard]] Diagnosis diagnose(const Suspect& suspect, const Hypotheses& hypotheses,
                                 const GoldenFolder& golden, const Dump& dump);

}  // namespace goldshard
