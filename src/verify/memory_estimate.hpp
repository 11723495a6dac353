#pragma once

#include <set>

#include "ops/op.hpp"
#include "verify/compare/compare.hpp"

// The peak memory of `op` and `compare`, in bytes, from shapes alone.
namespace goldshard {

enum class OpWork { run, judge };

[[nodiscard]] double estimate_op(const Op& op, const TensorSource& inputs,
                                 const OpSettings& settings, OpWork work);

/// `stock` needs only its manifest and what is missing.
[[nodiscard]] double estimate_comparison(const Comparison& stock, const ModelConfig& config);

/// The disk space that `golden` needs while it writes the tensors of these names.
[[nodiscard]] double estimate_disk(const Job& job, const Shape& batch, const Layout& layout,
                                   const std::set<std::string>& names);

}  // namespace goldshard
