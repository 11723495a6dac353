#pragma once

#include <optional>

#include <goldshard/autodiff/variable.hpp>

// How a mixture of experts gets from a router's logits [..., E] to each token's experts.

namespace goldshard {

/// The `count` experts with the largest logits, largest first, as i64 [..., count]. Among equals
/// the lowest index wins, and a NaN is the largest.
[[nodiscard]] Tensor choose_experts(const Tensor& logits, std::int64_t count);

/// The experts lie in `count` equal runs, and a token may use those of the best `kept`.
struct ExpertGroups {
  std::int64_t count = 1;
  std::int64_t kept = 1;
};

/// [..., count]: the sum of each group's two largest `scores` [..., E].
[[nodiscard]] Tensor group_scores(const Tensor& scores, std::int64_t count);
/// The `scores`, with -inf outside each token's best groups. DeepSeek-V3 chooses its experts from
/// that, and its scores are the sigmoids of the logits plus a bias that balances the load.
[[nodiscard]] Tensor within_best_groups(const Tensor& scores, const ExpertGroups& groups);

struct RouteOptions {
  /// Whether each token's weights are divided by their sum.
  bool normalize = true;
  /// Joins the gradient of the probabilities, to whose shape it broadcasts. See `BalancingLoss`.
  std::optional<Tensor> probability_gradient = {};
  /// Whether each probability is the sigmoid of its own logit, and not a share of the softmax.
  bool sigmoid = false;
  /// Multiplies the weights last.
  double scale = 1;
};

struct Routing {
  /// [..., count]: the experts, and their weights in f32.
  Tensor experts;
  Variable weights;
  /// [..., E]: those of all experts, in f32.
  Tensor probabilities;
};

/// The weights of each token's distinct `experts`: by default, their shares of the softmax.
[[nodiscard]] Routing route(const Variable& logits, const Tensor& experts,
                            const RouteOptions& options = {});

}  // namespace goldshard
