#pragma once

#include "compare/compare.hpp"
#include "compare/dump.hpp"

namespace goldshard {

/// Fills in the tensors, the first mismatch and the notes. If the dump fails, it is tried under
/// other assumptions about the run too.
void judge_to_rounding(const GoldenFolder& golden, const Dump& dump, const CompareOptions& options,
                       Comparison& result);

}  // namespace goldshard
