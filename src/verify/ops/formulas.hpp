#pragma once

#include <map>
#include <string>

#include "verify/ops/bounded.hpp"
#include "verify/ops/op.hpp"

namespace goldshard::bounds {

using Results = std::map<std::string, Bounded>;

/// The outputs of `op`, before their last rounding, as the least careful kernel that is still
/// correct would compute them. An output that must be exact is left out.
[[nodiscard]] Results evaluate(const Op& op, const OpCall& call);

}  // namespace goldshard::bounds
