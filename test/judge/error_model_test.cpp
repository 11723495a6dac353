// The parts of the judges that stand in for plainer ones.

#include <algorithm>
#include <cmath>

#include "judge/bounds/exponential.hpp"
#include "judge/op_verdicts.hpp"
#include "judge/ops/tiles.hpp"
#include "support/checks.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("the judges' exponential agrees with the standard one") {
  for (int i = -70700; i <= 70800; i += 7) {
    const double x = i / 100.0;
    REQUIRE(std::abs(bounds::exponential(x) / std::exp(x) - 1) < 1e-15);
  }
  CHECK(bounds::exponential(0) == 1);
  CHECK(bounds::exponential(-HUGE_VAL) == 0);
  CHECK(bounds::exponential(1e300) == HUGE_VAL);
  CHECK(std::isnan(bounds::exponential(NAN)));
}

TEST_CASE("roundings that are applied together add what they add one by one") {
  const Bounded x = Bounded(noise({64}, "x") * exp(noise({64}, "size") * 8)) * 0.3;
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    const Fields together = stored(stored(x, dtype), dtype).fields();
    const Fields apart = stored(stored(x.settled(), dtype).settled(), dtype).fields();
    for (const std::size_t i : {1, 2, 4}) CHECK(all(less(abs(together[i] / apart[i] - 1), 1e-3)));
  }
}

TEST_CASE("a function passes an error on by the slope of its steeper chord") {
  const auto check = [](Bounded (*bounded)(const Bounded&), double (*f)(double), double at) {
    for (const double by : {0.01, 0.05, 0.3}) {
      const Bounded x({}, [=](std::int64_t) { return bounds::Number{at, by, by * by}; });
      const double chord = std::max(f(at + by) - f(at), f(at) - f(at - by));
      CHECK(bounded(x).value().item() == doctest::Approx(f(at)).epsilon(1e-12));
      CHECK(bounded(x).worst().item() == doctest::Approx(chord).epsilon(0.005).scale(0));
    }
  };
  for (const double at : {0.4, 1.0, 2.0}) {
    check(
        bounds::log, [](double v) { return std::log(v); }, at);
    check(
        bounds::erf, [](double v) { return std::erf(v); }, at);
    check(
        bounds::tanh, [](double v) { return std::tanh(v); }, -at);
  }
}

TEST_CASE("two large values that look cut off prove nothing, and all values do") {
  const Tensor is_large = less(arange(200), 2);
  const Tensor right = select(is_large, full({200}, 1007.9), abs(noise({200}, "x")));
  const Tensor cut_off = cut(right, 16);
  const auto seems_cut = [&](const Tensor& actual) {
    return likeness(actual, right, cut_off, DType::bf16).fails();
  };
  CHECK(!seems_cut(select(is_large, cut_off, wide(cast(right, DType::bf16)))));
  CHECK(seems_cut(cut_off));
}

TEST_CASE("a formula in tiles has the values and errors of the whole") {
  const Op op = find_op("layer_norm");
  const NamedTensors inputs{{"x", noise({3, 7, 40}, "x")},
                            {"weight", noise({40}, "weight")},
                            {"bias", noise({40}, "bias")},
                            {"out.grad", noise({3, 7, 40}, "dy")}};
  const OpCall call = read_call(op, as_source(inputs), {});
  const auto errors = [](const std::string&, const Bounded& x) {
    return Fields{x.value(), x.variance(), x.in_all()};
  };
  const auto whole = formula_in_tiles(op, call, errors);
  REQUIRE(whole.size() == 4);
  for (const auto& [name, tiled] : formula_in_tiles(op, call, errors, 160)) {
    CHECK(same_bits(tiled[0], whole.at(name)[0]));
    CHECK(same_bits(tiled[1], whole.at(name)[1]));
    CHECK(relative_error(tiled[2], whole.at(name)[2]) < 1e-12);
  }
}

TEST_CASE("a product in tiles has the values and errors of the whole") {
  const Op op = find_op("matmul");
  const NamedTensors inputs{
      {"a", noise({3, 100, 20}, "a")}, {"b", noise({20, 530}, "b")}, {"bias", noise({530}, "c")}};
  const OpCall call = read_call(op, as_source(inputs), {});
  const Fields tiled = formula_in_tiles(op, call, [](const std::string&, const Bounded& x) {
                         return Fields{x.value(), x.variance()};
                       }).at("out");
  const Bounded whole = op.formula(call).at("out");
  CHECK(relative_error(tiled[0], whole.value()) < 1e-14);
  CHECK(relative_error(tiled[1], whole.variance()) < 1e-12);
}

TEST_CASE("a query without a key gets zeros, the mean of all values, or those of a large score") {
  const Op op = find_op("attention");
  const NamedTensors inputs{{"q", ones({1, 1, 1, 1})},
                            {"k", Tensor({1, 3, 1, 1}, {3, 20, -5})},
                            {"v", Tensor({1, 3, 1, 1}, {1, 2, 6})},
                            {"mask", zeros({3}, DType::boolean)}};
  OpCall call = read_call(op, as_source(inputs), {});
  for (const auto& [keyless, wanted] :
       {std::pair{std::optional<double>(), 0.0}, {-0x1p100, 3.0}, {-0x1.8p28, 2.0}}) {
    call.settings.keyless = keyless;
    CHECK(std::abs(run_op(op, call).at("out").item() - wanted) < 1e-6);
    CHECK(std::abs(op.formula(call).at("out").value().item() - wanted) < 1e-6);
  }
}

TEST_CASE("an f16 mask may round a score near a tie either way, in a row without a key") {
  const Op op = find_op("attention");
  const auto half = [](const Tensor& x) { return cast(x, DType::f16); };
  // Scores become multiples of 32, so there is a tie at 16.
  const auto accepts = [&](double second_score, double out) {
    const NamedTensors inputs{{"q", half(ones({1, 1, 1, 1}))},
                              {"k", half(Tensor({1, 3, 1, 1}, {3.0, second_score, -5.0}))},
                              {"v", half(Tensor({1, 3, 1, 1}, {1, 2, 6}))},
                              {"mask", zeros({3}, DType::boolean)}};
    OpCall call = read_call(op, as_source(inputs), {});
    call.settings.keyless = -0x1.8p28;
    const Expectation expected = expectation_of(sizes_of(op.formula(call).at("out"), DType::f64));
    return !mismatch(full({1, 1, 1, 1}, out), expected).fails();
  };
  for (const double near : {15.9921875, 16.0}) {
    CHECK(accepts(near, 2));
    CHECK(accepts(near, 3));
  }
  CHECK(!accepts(15, 2));
  CHECK(!accepts(17, 3));
}

TEST_CASE("a product may lose all its subnormal terms, but not terms a hundred times as large") {
  const auto losing_all = [](double term) {
    const Bounded total = matmul(Bounded(full({1, 256}, term)), Bounded(ones({256, 1})));
    return mismatch(zeros({1, 1}), expectation_of(sizes_of(total, DType::f64)));
  };
  CHECK(!losing_all(0x1.fp-127).fails());
  CHECK(losing_all(0x1p-120).fails());
}

}  // namespace
}  // namespace goldshard::test
