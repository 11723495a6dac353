// Each rule's σ, against the errors of a simulated kernel that makes the roundings it stands for.

#include <cmath>

#include <goldshard/nn/functions.hpp>

#include "judge/bounds/softmax.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/narrow.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

constexpr DType narrow = DType::bf16;

Tensor in_f64(const Tensor& x) {
  return cast(x, DType::f64);
}

Tensor lossy(const Tensor& x) {
  return in_f64(cast(x, narrow));
}

Bounded kept(const Tensor& x) {
  return stored(Bounded(x), narrow);
}

// The bound of a rounding is that of the bottom of its binade, so the errors of single roundings
// come to about 0.74 σ. `least` is lower where a rule covers more than is simulated.
void check_scatter(const std::string& rule, const Bounded& model, const Tensor& kernel,
                   double least = 0.55) {
  const Tensor errors = abs(in_f64(kernel) - model.value());
  const Tensor in_stddevs = errors / sqrt(model.variance());
  const double scatter = arrays::norm(in_stddevs) / std::sqrt(static_cast<double>(errors.numel()));
  INFO(rule, ": the scatter is ", scatter, " σ");
  CHECK(scatter < 1);
  CHECK(scatter > least);
  CHECK(all(less_equal(errors, model.worst())));
}

TEST_CASE("storing a value, and passing its error through a function") {
  const Tensor x = in_f64(noise({64, 64}, "x"));
  const Tensor size = abs(x) + 0.1;
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32})
    check_scatter(to_string(dtype), stored(Bounded(x / 3), dtype), cast(x / 3, dtype));
  const auto exact = [](Tensor (*f)(const Tensor&), const Tensor& given) {
    return f(wide(lossy(given)));
  };
  check_scatter("square", square(kept(x)), lossy(x) * lossy(x));
  check_scatter("sqrt", sqrt(kept(size)), exact(sqrt, size));
  check_scatter("inverse_root", inverse_root(kept(size), 0), 1 / sqrt(lossy(size)));
  check_scatter("exp", exp(kept(x)), exact(exp, x));
  check_scatter("log", log(kept(size)), exact(log, size));
  check_scatter("tanh", tanh(kept(x)), exact(tanh, x));
  check_scatter("erf", erf(kept(x)), exact(erf, x));
  // These two take the steepest slope everywhere.
  check_scatter("sin", sin(kept(x)), exact(sin, x), 0.4);
  check_scatter("cos", cos(kept(x)), exact(cos, x), 0.4);
}

TEST_CASE("two operands with errors") {
  const Tensor a = in_f64(noise({64, 64}, "a"));
  const Tensor b = in_f64(noise({64, 64}, "b"));
  check_scatter("+", kept(a) + kept(b), lossy(a) + lossy(b));
  check_scatter("-", kept(a) - kept(b), lossy(a) - lossy(b));
  check_scatter("*", kept(a) * kept(b), lossy(a) * lossy(b));
  check_scatter("/", kept(a) / kept(b), lossy(a) / lossy(b));
}

TEST_CASE("sums") {
  const Tensor x = in_f64(noise({1024, 96}, "x"));
  check_scatter("terms with errors", row_sum(kept(x)), row_sums(lossy(x)));
  // The rule is for any order, for tensor cores that cut, and adds twice what this order loses.
  check_scatter("in f32", row_sum(Bounded(x)), running_row_sums(x), 0.15);

  std::vector<Bounded> parts;
  parts.reserve(4);
  for (int rank = 0; rank < 4; ++rank) parts.emplace_back(slice(lossy(x), 1, {rank, rank + 1}));
  // Each addition may be of the parts' whole magnitude.
  check_scatter("over ranks", add_stored(parts, narrow),
                running_row_sums(slice(lossy(x), 1, {0, 4}), narrow), 0.2);
}

TEST_CASE("matrix products") {
  const Tensor a = in_f64(noise({64, 128}, "a"));
  const Tensor b = in_f64(noise({128, 64}, "b"));
  const auto in_parts = [&](std::int64_t count, DType accumulator) {
    return running_sum(count, accumulator, [&](std::int64_t i) {
      const Range k{i * 128 / count, (i + 1) * 128 / count};
      return cast(matmul(slice(lossy(a), 1, k), slice(lossy(b), 0, k)), accumulator);
    });
  };
  // The rule also covers tensor cores, which cut each product short.
  check_scatter("in f32", matmul(Bounded(lossy(a)), Bounded(lossy(b))), in_parts(128, DType::f32),
                0.05);
  check_scatter("a with errors", matmul(kept(a), Bounded(b)), matmul(lossy(a), b));
  check_scatter("b with errors", matmul(Bounded(a), kept(b)), matmul(a, lossy(b)));

  const auto placed = [&](bounds::SumForm form) {
    form.rounding = bounds::storing(narrow);
    return matmul(Bounded(a), Bounded(b), form);
  };
  check_scatter("rounded factors", placed({}), matmul(lossy(a), lossy(b)));
  check_scatter("four parts", placed({.parts = 4}), in_parts(4, narrow), 0.4);
  check_scatter("a narrow total", placed({.has_narrow_total = true}), in_parts(128, narrow), 0.4);
  check_scatter("cut factors", matmul(Bounded(a), Bounded(b), {.cut = 0x1p-10}),
                matmul(in_f64(cut(a, 13)), in_f64(cut(b, 13))));
}

TEST_CASE("softmax") {
  const Tensor scores = in_f64(noise({128, 48}, "scores")) * 2;
  const Tensor values = in_f64(noise({48, 32}, "values"));
  const bounds::Softmax model(kept(scores), DType::f32);
  const Tensor shares = in_f64(softmax(Variable(wide(lossy(scores)))).value());
  check_scatter("shares", model.shares(), shares);
  check_scatter("a mean by them", model.mean_of(values, values, {}), matmul(shares, values));
  check_scatter("the log of the sum", model.log_sum(), log(row_sums(exp(wide(lossy(scores))))));
}

}  // namespace
}  // namespace goldshard::test
