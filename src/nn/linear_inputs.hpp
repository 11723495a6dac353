#pragma once

#include <optional>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/layers.hpp>

// A layer's parameters, as the op `linear` takes them.
namespace goldshard {

[[nodiscard]] inline Variable weight_out_in(const Linear& layer) {
  const Variable& weight = layer.weight();
  return layer.layout() == WeightLayout::out_in ? weight : transpose(weight);
}

[[nodiscard]] inline std::optional<Variable> bias_of(const Linear& layer) {
  if (!layer.bias()) return std::nullopt;
  return static_cast<const Variable&>(*layer.bias());
}

}  // namespace goldshard
