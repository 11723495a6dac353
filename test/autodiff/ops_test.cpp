#include "support/gradients.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("arithmetic agrees with finite differences, broadcasting too") {
  const Tensor a = noise({2, 1, 3});
  const Tensor b = abs(noise({4, 1}, 2)) + 0.5;
  CHECK_GRADIENTS(x[0] + x[1], a, b);
  CHECK_GRADIENTS(x[0] - x[1], a, b);
  CHECK_GRADIENTS(x[0] * x[1], a, b);
  CHECK_GRADIENTS(x[0] / x[1], a, b);
  CHECK_GRADIENTS((x[0] + 2) * (3 - x[0]) / 4 + 5 / x[0] - (1 + 2 * -x[0] * 3 - 1), b);
  CHECK_GRADIENTS(select(greater(a, 0), x[0], x[1]), a, b);
}

TEST_CASE("functions agree with finite differences") {
  const Tensor any_sign = noise({7});
  const Tensor positive = abs(any_sign) + 0.5;
  CHECK_GRADIENTS(sqrt(x[0]), positive);
  CHECK_GRADIENTS(log(x[0]), positive);
  CHECK_GRADIENTS(exp(x[0]), any_sign);
  CHECK_GRADIENTS(tanh(x[0]), any_sign);
  CHECK_GRADIENTS(erf(x[0]), any_sign);
  CHECK_GRADIENTS(sin(x[0]), any_sign);
  CHECK_GRADIENTS(cos(x[0]), any_sign);
  CHECK_GRADIENTS(sigmoid(x[0]), any_sign);
  const auto through_f32 = [](const auto& x) { return cast(cast(x[0], DType::f32), DType::f64); };
  CHECK(check_gradients(through_f32, {any_sign}, {.step = 0.125, .tolerance = 1e-5}));
}

TEST_CASE("reductions agree with finite differences") {
  const Tensor a = noise({2, 3, 4});
  CHECK_GRADIENTS(sum(x[0]), a);
  CHECK_GRADIENTS(sum(x[0], 1), a);
  CHECK_GRADIENTS(mean(x[0]), a);
  CHECK_GRADIENTS(mean(x[0], -1), a);
  CHECK_GRADIENTS(matmul(x[0], x[1]), a, noise({4, 5}, 2));
  CHECK_GRADIENTS(matmul(x[0], x[1]), a, noise({2, 4, 5}, 2));
  CHECK_GRADIENTS(linear(x[0], x[1], x[2]), a, noise({5, 4}, 2), noise({5}, 3));
  CHECK_GRADIENTS(linear(x[0], transpose(x[1])), noise({4}), noise({4, 5}, 2));
}

TEST_CASE("views agree with finite differences") {
  const Tensor a = noise({2, 3, 4});
  CHECK_GRADIENTS(reshape(x[0], {4, -1}), a);
  CHECK_GRADIENTS(transpose(x[0], 0, 2), a);
  CHECK_GRADIENTS(slice(x[0], -1, {1, 3}), a);
  CHECK_GRADIENTS(take(x[0], 1, Tensor({2, 2}, {2, 0, 2, 2}, DType::i64)), a);
  CHECK_GRADIENTS(concatenate({x[0], x[1], x[0]}, 1), a, noise({2, 1, 4}, 2));
}

TEST_CASE("the gradient check notices a wrong derivative") {
  const auto wrong = [](const std::vector<Variable>& x) {
    return record("flip", transpose(x[0].value()), {x[0]},
                  [](const Tensor& dy) { return Gradients{Sum(dy)}; });
  };
  const GradientCheck check = check_gradients(wrong, {noise({2, 2})});
  CHECK_FALSE(check.passed);
  CHECK(check.worst.find("of input 0") != std::string::npos);
}

TEST_CASE("split, stack and unsqueeze have the tensor ops' values, and the right gradients") {
  const Tensor values = noise({2, 6});
  CHECK(same_bits(stack(split(constant(values), -1, {2, 2, 2}), 1).value(),
                  reshape(values, {2, 3, 2})));
  CHECK_GRADIENTS(stack(split(x[0], 1, {3, 3}), -1), values);
  CHECK_GRADIENTS(unsqueeze(split(x[0], 1, {1, 0, 5})[2], 1), values);
}

}  // namespace
}  // namespace goldshard::test
