#pragma once

#include "compare/compare.hpp"
#include "compare/dump.hpp"

namespace goldshard {

/// Fails each reduced gradient, moment and new weight whose data-parallel copies differ in a bit.
/// Each of them may be right to within rounding, but the replicas will drift apart.
void require_equal_replicas(const Dump& dump, Comparison& result);

}  // namespace goldshard
