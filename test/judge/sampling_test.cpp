// The noise of a sample, and what a few samples say about a kernel, against real roundings.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "judge/sampling/claim.hpp"
#include "judge/sampling/noise.hpp"
#include "judge/sampling/scatter.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard::sampling {
namespace {

Tensor wide(const Tensor& x) {
  return cast(x, DType::f64);
}

Tensor noisy(const Tensor& x, DType dtype, std::uint32_t seed) {
  std::vector<double> values = x.to_vector();
  perturb({values, values.data()}, {{Source::storing, dtype}}, seed);
  return {x.shape(), values, DType::f64};
}

Tensor draws(const Shape& shape, std::uint64_t seed) {
  return wide(normal(shape, {.seed = seed})) / 3;
}

// A product of three, whose first part is stored. `first` is broadcast.
Claim product_claim(const Tensor& first, const Tensor& last, double factor) {
  const Tensor kernel = wide(cast(first, DType::bf16)) * last * factor;
  Claim claim{"out", cast(kernel, DType::bf16), first * last, DType::bf16};
  for (int seed = 0; seed < full_samples; ++seed)
    claim.errors.push_back(noisy(first, DType::bf16, seed) * last - claim.truth);
  return claim;
}

TEST_CASE("the noise of storing is between one and two real roundings") {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f8e4m3}) {
    for (const double size : {1.0, dtype == DType::f16 ? 1e-6 : 3.0}) {
      const Tensor x = draws({10000}, 1) * size;
      const double ratio =
          arrays::norm(noisy(x, dtype, 0) - x) / arrays::norm(wide(cast(x, dtype)) - x);
      CHECK(ratio > 1);
      CHECK(ratio < 2);
    }
  }
}

TEST_CASE("equal values get equal noise, and stored ones none") {
  const Tensor x = draws({1000}, 2);
  const Tensor once = noisy(x, DType::bf16, 5);
  CHECK(all(equal(noisy(-x, DType::bf16, 5), -once)));
  CHECK(all(equal(noisy(once * 2, DType::bf16, 6), once * 2)));
  CHECK(all(equal(noisy(once, DType::f32, 6), once)));
  CHECK_FALSE(any(equal(noisy(x, DType::bf16, 6), once)));
  CHECK_FALSE(any(equal(noisy(noisy(x, DType::f32, 6), DType::bf16, 6), noisy(x, DType::f32, 6))));
  const Tensor held = wide(cast(x, DType::bf16));
  CHECK(all(equal(noisy(held, DType::bf16, 5), held)));
}

TEST_CASE("several errors on blocks equal one at a time on the whole, and spare masks") {
  std::vector<double> whole = draws({2000}, 3).to_vector();
  std::fill(whole.begin() + 100, whole.begin() + 767, 0.0);
  std::fill(whole.begin() + 1000, whole.begin() + 1700, -HUGE_VAL);
  const std::vector<double> given = whole;
  const std::vector<Error> errors{{Source::terms, DType::f32, 64}, {Source::storing, DType::f16}};
  std::vector<double> blocks(given.size(), 1.0);
  for (const std::uint32_t first : {0U, 500U, 1000U, 1500U})
    perturb({std::span(given).subspan(first, 500), &blocks[first], first}, errors, 7);
  for (const Error& error : errors) perturb({whole, whole.data()}, {error}, 7);
  CHECK(blocks == whole);
  for (std::size_t i = 0; i < given.size(); ++i)
    CHECK((whole[i] == given[i]) == (given[i] == 0 || std::isinf(given[i])));
}

TEST_CASE("samples show what a row or the whole tensor shares") {
  const Tensor last = draws({64, 256}, 3);
  const auto scatter = [&](const Shape& shape) {
    const Claim claim = product_claim(draws(shape, 4), last, 1);
    return scatter_of(claim.truth, claim.errors);
  };
  CHECK(scatter({64, 256}).in_row[0] < 0.75);
  CHECK(scatter({64, 1}).in_row[0] >= 1);
  CHECK(scatter({64, 256}).in_all < 0.25);
  CHECK(scatter({1, 1}).in_all >= 1);
}

TEST_CASE("real roundings pass, and two percent does not") {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    for (const Shape& shape : {Shape{32, 100}, Shape{32, 1}, Shape{1, 100}, Shape{1, 1}}) {
      CAPTURE(seed);
      CAPTURE(shape);
      const Tensor first = draws(shape, seed);
      const Tensor last = draws({32, 100}, 100 + seed);
      CHECK(judge(product_claim(first, last, 1)).status() == Status::pass);
      CHECK(judge(product_claim(first, last, 1.025), Mistakes())
                .diagnosis.value_or(Diagnosis())
                .cause == "scaled");
    }
  }
}

TEST_CASE("another algorithm may scatter, but not scale, and not in 16 bits") {
  const Tensor truth = draws({32, 100}, 7);
  const auto status = [&](const Tensor& kernel) {
    Claim claim{"out", cast(kernel, DType::f32), truth};
    claim.own_resolution = judge(claim).mismatch.resolution;
    claim.algorithm = DType::f32;
    claim.cancelling = 1;
    for (int seed = 0; seed < full_samples; ++seed) {
      std::vector<double> values = truth.to_vector();
      perturb({values, values.data()}, {{Source::algorithm, DType::f32}}, seed);
      claim.errors.push_back(Tensor(truth.shape(), values, DType::f64) - truth);
    }
    return judge(claim).status();
  };
  CHECK(status(truth * (1 + draws({32, 100}, 8) * 2e-5)) == Status::pass);
  CHECK(status(truth * (1 + 4e-6)) == Status::fail);
  CHECK(status(cast(truth, DType::f16)) == Status::fail);
}

}  // namespace
}  // namespace goldshard::sampling
