#pragma once

#include <string>
#include <vector>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// Throws an InputError that names the first setting that makes no sense.
void validate(const UpdateRule& rule);

/// The rule and all its settings.
[[nodiscard]] std::string to_string(const UpdateRule& rule);

/// The keys of `ParameterState::tensors`. All start as zeros.
[[nodiscard]] std::vector<std::string> state_names(const UpdateRule& rule);

/// One step on `gradient` times `clip`. Advances `state`, and returns the new weight.
[[nodiscard]] Tensor update(const UpdateRule& rule, const Tensor& weight, const Tensor& gradient,
                            double clip, ParameterState& state);

}  // namespace goldshard
