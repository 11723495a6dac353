// A bound that is too small changes only about one element in millions, so no digest would notice.

#include <algorithm>
#include <cmath>

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"
#include "support/oracle.hpp"
#include "tensor/fold.hpp"
#include "tensor/gemm.hpp"
#include "tensor/matmul_estimate.hpp"
#include "tensor/term.hpp"

namespace goldshard::test {
namespace {

// The exact value of each element of a b.
std::vector<ExactSum> exact_product(const Tensor& a, const Tensor& b) {
  const std::vector<double> x = a.to_vector();
  const std::vector<double> y = b.to_vector();
  const std::int64_t depth = a.size(1);
  const std::int64_t columns = b.size(1);
  std::vector<ExactSum> totals(a.size(0) * columns);
  for (std::int64_t i = 0; i < std::ssize(totals); ++i) {
    for (std::int64_t k = 0; k < depth; ++k)
      totals[i].add(x[i / columns * depth + k] * y[k * columns + i % columns]);
  }
  return totals;
}

// How many of the `estimates`, values and then bounds, are too far from `totals`. The 0.1% is the
// rounder's, for the rounding of the bound itself.
int beyond_bounds(const std::vector<ExactSum>& totals, const std::vector<double>& estimates) {
  int count = 0;
  for (std::size_t i = 0; i < totals.size(); ++i) {
    ExactSum error = totals[i];
    error.add(-estimates[i]);
    count += error.is_within(1.001 * estimates[totals.size() + i]) ? 0 : 1;
  }
  return count;
}

std::vector<double> estimate(const Terms& terms, std::int64_t rows, std::int64_t columns) {
  std::vector<double> memory(2 * rows * columns);
  Estimates into(memory.data(), rows * columns);
  for (const TermPtr& term : terms) {
    term->prepare();
    term->estimate({{0, rows}, {0, columns}}, into);
  }
  return memory;
}

// "one-sided" is a large product and then many that are lost beside it, so that errors add up.
std::pair<Tensor, Tensor> operands(const std::string& kind, const Shape& mkn, DType dtype) {
  if (kind != "one-sided") return hard_operands(kind, mkn, dtype, 1);
  const double tiny = dtype == DType::f16 ? 0x1p-24 : 0x1.fp-27;
  const Tensor line = cast(select(equal(arange(mkn[1]), 0), 1024, full({}, 1024 * tiny)), dtype);
  return {broadcast_to(line, {mkn[0], mkn[1]}), transpose(broadcast_to(line, {mkn[2], mkn[1]}))};
}

template <class Check>
void for_all_operands(Check check) {
  std::vector<std::string> kinds = data_kinds();
  kinds.back() = "one-sided";  // What is not finite needs no bound.
  for (const std::string& kind : kinds) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      for (const Shape& mkn : {Shape{1, 2000, 3}, {9, 7, 26}, {9, 500, 5}}) {
        INFO(kind, " in ", to_string(dtype), " ", to_string(mkn));
        const auto [a, b] = operands(kind, mkn, dtype);
        check(a, b, exact_product(a, b));
      }
    }
  }
}

TEST_CASE("the estimate of every kind of term lies within its bound") {
  for_all_operands([](const Tensor& a, const Tensor& b, const std::vector<ExactSum>& totals) {
    const Shape mkn{a.size(0), a.size(1), b.size(1)};
    const auto beyond = [&](const Terms& terms) {
      return beyond_bounds(totals, estimate(terms, mkn[0], mkn[2]));
    };
    const auto part = [&](Range k) { return matmul_term(slice(a, 1, k), slice(b, 0, k)); };
    const Terms parts{part({0, 1}), part({1, 4}), part({4, mkn[1]})};
    const Tensor left = broadcast_to(unsqueeze(a, 2), mkn);
    const Tensor right = broadcast_to(b, mkn);
    std::vector<std::int64_t> rows(3 * mkn[0]);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = static_cast<std::int64_t>(i) % mkn[0];
    const auto only = [&](Range k) {
      return select(less(arange(mkn[1]), k.begin), 0, select(less(arange(mkn[1]), k.end), a, 0));
    };
    const TermPtr stacked =
        matmul_term(concatenate({only({0, 1}), only({1, 4}), only({4, mkn[1]})}, 0), b);

    CHECK(beyond({matmul_term(a, b)}) == 0);
    CHECK(beyond({matmul_term(transpose(b), transpose(a))->transposed(mkn[2])}) == 0);
    CHECK(beyond(parts) == 0);
    CHECK(beyond({masked_matmul_term(a, b, ones(a.shape(), DType::boolean))}) == 0);
    CHECK(beyond({axes_term({left, right}, {1})}) == 0);
    CHECK(beyond({moved_term(stacked, mkn[2], rows, mkn[2])}) == 0);
    CHECK(beyond({folded_term(parts, {mkn[0], mkn[2]})}) == 0);

    const auto row_totals = exact_product(a, ones({mkn[1], 1}));
    CHECK(beyond_bounds(row_totals, estimate({axes_term({a}, {1})}, 1, mkn[0])) == 0);
    CHECK(beyond_bounds(row_totals, estimate({axes_term({transpose(a)}, {0})}, 1, mkn[0])) == 0);
  });
}

TEST_CASE("the bound of a matmul holds, and one that is left out is noticed") {
  int inexact = 0;
  for_all_operands([&](const Tensor& a, const Tensor& b, const std::vector<ExactSum>& totals) {
    const Tensor columns = transpose(b);
    std::vector<double> memory(2 * totals.size());
    estimate_matmul({a, 0, {0, a.size(0)}}, {columns, 0, {0, b.size(1)}}, a.size(1), memory.data(),
                    &memory[totals.size()]);
    CHECK(beyond_bounds(totals, memory) == 0);
    std::fill_n(&memory[totals.size()], totals.size(), 0.0);
    inexact += beyond_bounds(totals, memory);
  });
  CHECK(inexact > 1000);
}

TEST_CASE("zeros that come from no addend at all are proved, and the other bounds still hold") {
  // Rows from 20 on meet only the zeros of b.
  const Tensor steps = arange(40);
  const Tensor a = select(less_equal(unsqueeze(steps, 1), steps), normal({40, 40}, {.seed = 1}), 0);
  const Tensor b = select(less(steps, 20), normal({16, 40}, {.seed = 2}), 0);
  constexpr std::int64_t size = 640;
  std::vector<double> memory(2 * size);
  estimate_matmul({a, 0, {0, 40}}, {b, 0, {0, 16}}, 40, memory.data(), &memory[size]);
  CHECK(beyond_bounds(exact_product(a, transpose(b)), memory) == 0);
  CHECK(std::count(memory.begin() + size, memory.end(), 0.0) == size / 2);
}

TEST_CASE("every kernel errs by at most one rounding for each addend, as the bounds assume") {
  for_all_operands([](const Tensor& whole_a, const Tensor& whole_b, const auto& /*totals*/) {
    const std::int64_t depth = std::min(whole_a.size(1), gemm_depth);
    const Tensor a = slice(whole_a, 1, {0, depth});
    const Tensor b = slice(whole_b, 0, {0, depth});
    const std::vector<float> x = cast(a, DType::f32).to_vector<float>();
    const std::vector<float> y = cast(b, DType::f32).to_vector<float>();
    const std::vector<ExactSum> totals = exact_product(a, b);
    for (const GemmKernel& kernel : gemm_kernels()) {
      INFO(std::string(kernel.name));
      std::vector<double> memory(totals.size());
      std::vector<double> rows(a.size(0));
      std::vector<double> columns(b.size(1));
      kernel.run({{x.data(), a.size(0), depth, 1},
                  {y.data(), b.size(1), 1, b.size(1)},
                  depth,
                  memory.data(),
                  true,
                  rows.data(),
                  columns.data()});
      for (const double row : rows) {
        for (const double column : columns)
          memory.push_back(static_cast<double>(depth) * unit_roundoff * std::sqrt(row * column));
      }
      CHECK(beyond_bounds(totals, memory) == 0);
    }
  });
}

}  // namespace
}  // namespace goldshard::test
