#include <cmath>
#include <vector>

#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/routing.hpp>

#include "support/gradients.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("choose_experts takes the largest, the lowest index among equals, and NaN first") {
  const Tensor logits({5, 4}, {1,        4,   2, 3,  //
                               7,        7,   7, 7,  //
                               -0.0,     -1,  0, 5,  //
                               INFINITY, NAN, 1, NAN, -INFINITY, -INFINITY, -INFINITY, -9});
  const Tensor expected({5, 3}, {1, 3, 2, 0, 1, 2, 3, 0, 2, 1, 3, 0, 3, 0, 1}, DType::i64);
  for (const DType dtype : {DType::f32, DType::bf16})
    CHECK(same_bits(choose_experts(cast(logits, dtype), 3), expected));
  CHECK(same_bits(choose_experts(zeros({40}), 40), arange(40)));
  CHECK(choose_experts(zeros({2, 0, 4}), 2).shape() == Shape{2, 0, 2});
}

TEST_CASE("route gives the chosen experts their shares of the softmax") {
  const Variable logits(log(Tensor({2, 4}, {1, 2, 3, 4, 5, 1, 1, 3})));
  const Tensor experts({2, 2}, {3, 0, 1, 3}, DType::i64);
  const Routing plain = route(logits, experts, {.normalize = false});
  CHECK(relative_error(plain.probabilities, exp(logits.value()) / 10) < 1e-6);
  CHECK(relative_error(plain.weights.value(), Tensor({2, 2}, {0.4, 0.1, 0.1, 0.3})) < 1e-6);
  CHECK(relative_error(route(logits, experts).weights.value(),
                       Tensor({2, 2}, {0.8, 0.2, 0.25, 0.75})) < 1e-6);
  CHECK(route(cast(logits, DType::bf16), experts).weights.dtype() == DType::f32);
}

TEST_CASE("route has the right derivative") {
  const Tensor logits = noise({2, 3, 5});
  for (const int count : {1, 2, 5}) {
    const Tensor experts = choose_experts(logits, count);
    for (const bool normalize : {false, true}) {
      CHECK_GRADIENTS(route(x[0], experts, {.normalize = normalize}).weights, logits);
      if (normalize && count == 1) continue;  // The one weight is constant.
      const RouteOptions sigmoids{.normalize = normalize, .sigmoid = true, .scale = 2.5};
      CHECK_GRADIENTS(route(x[0], experts, sigmoids).weights, logits);
    }
  }
}

TEST_CASE("sigmoid weights are scaled last, and are 0 where all underflow") {
  const Variable logits(Tensor({2, 3}, {0, std::log(3), 9, -200, -300, 0}));
  const Tensor experts({2, 2}, {0, 1, 0, 1}, DType::i64);
  CHECK(relative_error(route(logits, experts, {.sigmoid = true, .scale = 5}).weights.value(),
                       Tensor({2, 2}, {2, 3, 0, 0})) < 1e-6);
}

TEST_CASE("a group counts by its two best scores, and not by its best or by all") {
  const Tensor scores({1, 9}, {9, 0, 1, 5, -50, 6, 4, 4, 4});
  CHECK(same_bits(group_scores(scores, 3), Tensor({1, 3}, {10, 11, 8})));
  CHECK(same_bits(choose_experts(within_best_groups(scores, {3, 1}), 3),
                  Tensor({1, 3}, {5, 3, 4}, DType::i64)));
  CHECK(same_bits(within_best_groups(scores, {3, 3}), scores));
  CHECK(within_best_groups(zeros({0, 6}), {3, 2}).shape() == Shape{0, 6});
  for (const int count : {0, 2, 9}) CHECK_REFUSES(group_scores(scores, count), "equal groups");
  CHECK_REFUSES(within_best_groups(scores, {3, 4}), "cannot choose 4");
}

TEST_CASE("a gradient for the probabilities acts as a further loss on them") {
  const Tensor values = noise({3, 5}, 1, DType::f64);
  const Tensor experts = choose_experts(values, 2);
  const Tensor dw = noise({3, 2}, 2, DType::f64);
  const Tensor dp = noise({5}, 3, DType::f64);
  const Variable joined(values);
  backward(route(joined, experts, {.probability_gradient = dp}).weights, dw);
  const Variable apart(values);
  backward(sum(route(apart, experts).weights * constant(dw)) + sum(softmax(apart) * constant(dp)));
  CHECK(relative_error(joined.grad(), apart.grad()) < 1e-12);
}

TEST_CASE("routing refuses counts, shapes and experts that do not fit") {
  const Variable logits(zeros({2, 4}));
  CHECK_REFUSES(choose_experts(logits.value(), 0), "cannot choose 0");
  CHECK_REFUSES(choose_experts(logits.value(), 5), "cannot choose 5");
  CHECK_REFUSES(choose_experts(arange(4), 1), "choose_experts");
  CHECK_REFUSES(route(logits, zeros({3, 1}, DType::i64)), "needs logits");
  CHECK_REFUSES(route(logits, full({2, 1}, 4, DType::i64)), "route: expert");
}

}  // namespace
}  // namespace goldshard::test
