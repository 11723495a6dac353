#include <cmath>
#include <functional>
#include <vector>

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
  CHECK_GRADIENTS(maximum(x[0], x[1] - 1), a, b);
  CHECK_GRADIENTS(minimum(x[0], x[1] - 1), a, b);
}

TEST_CASE("functions agree with finite differences") {
  const Tensor any_sign = noise({7});
  const Tensor positive = abs(any_sign) + 0.5;
  CHECK_GRADIENTS(sqrt(x[0]), positive);
  CHECK_GRADIENTS(log(x[0]), positive);
  CHECK_GRADIENTS(rsqrt(x[0]), positive);
  CHECK_GRADIENTS(pow(x[0], -1.3), positive);
  CHECK_GRADIENTS(pow(x[0], 3), any_sign);
  CHECK_GRADIENTS(abs(x[0]), any_sign);
  CHECK_GRADIENTS(clamp(x[0], -0.5, 0.7), any_sign);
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
  CHECK_GRADIENTS(max(x[0], 1), a);
  CHECK_GRADIENTS(min(x[0], -1), a);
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
  CHECK_GRADIENTS(broadcast_to(x[0], {2, 3, 4, 2}), noise({3, 1, 2}));
  CHECK_GRADIENTS(slice(x[0], -1, {1, 3}), a);
  CHECK_GRADIENTS(take(x[0], 1, Tensor({2, 2}, {2, 0, 2, 2}, DType::i64)), a);
  CHECK_GRADIENTS(concatenate({x[0], x[1], x[0]}, 1), a, noise({2, 1, 4}, 2));
}

constexpr double inf = HUGE_VAL;
constexpr double nan = NAN;

// The expected values are those of PyTorch 2.16, apart from the signs of zeros, and the
// gradient of (-inf)^1.5, which is NaN there.
TEST_CASE("ties, kinks and special values follow PyTorch") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto check = [&](const std::function<Variable(const Variable&)>& op,
                           const std::vector<double>& at, const std::vector<double>& y,
                           const std::vector<double>& dx) {
      const Variable x(Tensor({std::ssize(at)}, at, dtype));
      const Variable result = op(x);
      backward(sum(result));
      CHECK(same_bits(result.value(), Tensor({std::ssize(y)}, y, dtype)));
      CHECK(same_bits(x.grad(), Tensor(x.shape(), dx, dtype)));
    };
    using V = const Variable&;
    const Variable two = constant(full({}, 2, dtype));
    check([](V x) { return abs(x); }, {-2, -0.0, 3, nan}, {2, 0, 3, nan}, {-1, 0, 1, 0});
    check([](V x) { return maximum(x, 2); }, {1, 2, 3, nan}, {2, 2, 3, nan}, {0, 0.5, 1, 1});
    check([&](V x) { return maximum(two, x); }, {1, 2, 3, nan}, {2, 2, 3, nan}, {0, 0.5, 1, 1});
    check([](V x) { return minimum(x, 2); }, {1, 2, 3, nan}, {1, 2, 2, nan}, {1, 0.5, 0, 1});
    check([](V x) { return clamp(x, -1, 0.3); }, {-3, -1, 0, 0.3, 5, nan},
          {-1, -1, 0, 0.3, 0.3, nan}, {0, 0, 1, 0, 0, 0});
    check([](V x) { return clamp(x, 1, inf); }, {0, 1, 2}, {1, 1, 2}, {0, 0, 1});
    const std::vector<double> rows{1, 3, 3, 1, 2, nan, nan, 5};
    check([](V x) { return max(reshape(x, {2, 4}), 1); }, rows, {3, nan}, {0, 1, 0, 0, 0, 1, 0, 0});
    check([](V x) { return min(reshape(x, {2, 4}), 1); }, rows, {1, nan}, {1, 0, 0, 0, 0, 1, 0, 0});
    check([](V x) { return rsqrt(x); }, {0, 4, inf, -1}, {inf, 0.5, 0, nan},
          {-inf, -0.0625, 0, nan});

    const std::vector<double> bases{-2, -0.0, 4, inf, -inf, nan};
    const auto power = [](double p) { return [p](V x) { return pow(x, p); }; };
    check(power(0), bases, {1, 1, 1, 1, 1, 1}, {0, 0, 0, 0, 0, 0});
    check(power(1), bases, bases, {1, 1, 1, 1, 1, 1});
    check(power(2), bases, {4, 0, 16, inf, inf, nan}, {-4, 0, 8, inf, -inf, nan});
    check(power(-1), bases, {-0.5, -inf, 0.25, 0, -0.0, nan}, {-0.25, -inf, -0.0625, 0, 0, nan});
    check(power(1.5), bases, {nan, 0, 8, inf, inf, nan}, {nan, 0, 3, inf, inf, nan});
  }
  const Tensor narrow = full({2}, 3, DType::f8e4m3);
  CHECK(same_bits(clamp(constant(narrow), -1e6, inf).value(), narrow));
  const Variable x(ones({2}));
  CHECK_REFUSES(clamp(x, 2, 1), "needs low <= high");
  CHECK_REFUSES(pow(x, inf), "must be finite");
  CHECK_REFUSES(broadcast_to(x, {3}), "broadcast");
}

TEST_CASE("pow has the bits of the primitives that it generalizes") {
  const Tensor x = exp(20 * noise({500}));
  CHECK(same_bits(pow(constant(-x), 2).value(), x * x));
  CHECK(same_bits(pow(constant(-x), -1).value(), -1 / x));
  CHECK(same_bits(pow(constant(x), 0.5).value(), sqrt(x)));
}

TEST_CASE("broadcast_to rounds no term of the gradient") {
  const Variable x(ones({}));
  const Variable wide = broadcast_to(x, {2});
  // Rounding each element's gradient first would lose the ones.
  backward(sum(wide * constant(Tensor({2}, {1e8, -1e8}))) + sum(wide));
  CHECK(x.grad().item() == 2);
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
