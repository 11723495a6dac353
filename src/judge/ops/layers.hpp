#pragma once

#include <functional>

#include <goldshard/autodiff/variable.hpp>

#include "judge/ops/op.hpp"

// Runs the library's own layers as ops, forward and backward.
namespace goldshard {

using Variables = std::map<std::string, Variable>;

/// `forward` gets the call's float inputs.
[[nodiscard]] NamedTensors differentiate(const OpCall& call, DType out_dtype,
                                         const std::function<Variable(const Variables&)>& forward);

[[nodiscard]] Variable own_rows(const Variable& x, const Group& world);

/// Ranks share out the rows of x [..., N], and `function` gets theirs as [rows, N].
[[nodiscard]] NamedTensors run_by_rows(const OpCall& call, const Group& world,
                                       const std::function<Variable(const Variables&)>& function);

}  // namespace goldshard
