#pragma once

#include "compare/compare.hpp"
#include "compare/dump.hpp"

namespace goldshard {

/// What keeps a dump without a fault from passing: a sentence for each thing that it did not show,
/// with what to do. If it is `partial`, it may lack ranks and parameters.
[[nodiscard]] std::vector<std::string> gaps_of(const Dump& dump, const Comparison& result,
                                               bool partial);

}  // namespace goldshard
