#pragma once

#include <optional>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/layers.hpp>

#include "autodiff/linear.hpp"

// A layer's parameters, as the op `linear` takes them.
namespace goldshard {

[[nodiscard]] inline std::optional<Variable> bias_of(const Linear& layer) {
  if (!layer.bias()) return std::nullopt;
  return static_cast<const Variable&>(*layer.bias());
}

[[nodiscard]] inline LinearTerms terms_of(const Linear& layer, const Variable& x) {
  return {x, layer.weight(), bias_of(layer), layer.layout() == WeightLayout::in_out};
}

[[nodiscard]] inline std::vector<Variable> inputs_of(const Linear& layer, const Variable& x) {
  return linear_inputs(x, layer.weight(), bias_of(layer));
}

}  // namespace goldshard
