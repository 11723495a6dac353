#pragma once

#include <optional>

#include <goldshard/autodiff/variable.hpp>

// How a mixture of experts gets from a router's logits [..., E] to each token's experts.

namespace goldshard {

/// The `count` experts with the largest logits, largest first, as i64 [..., count]. Among equals
/// the lowest index wins, and a NaN is the largest.
[[nodiscard]] Tensor choose_experts(const Tensor& logits, std::int64_t count);

struct RouteOptions {
  /// Whether each token's weights are divided by their sum.
  bool normalize = true;
  /// Joins the gradient of the probabilities, to whose shape it broadcasts. See `BalancingLoss`.
  std::optional<Tensor> probability_gradient = {};
};

struct Routing {
  /// [..., count]: the experts, and their weights in f32.
  Tensor experts;
  Variable weights;
  /// [..., E]: the softmax of all logits, in f32.
  Tensor probabilities;
};

/// The weights of each token's distinct `experts`: their shares of the softmax.
[[nodiscard]] Routing route(const Variable& logits, const Tensor& experts,
                            const RouteOptions& options = {});

}  // namespace goldshard
