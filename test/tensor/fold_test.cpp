#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/core/threads.hpp>
#include <goldshard/tensor/sum.hpp>

#include "support/checks.hpp"
#include "support/oracle.hpp"

namespace goldshard::test {
namespace {

// a times b, in ragged pieces of K, with a fold after each.
Sum folded_in_pieces(const Tensor& a, const Tensor& b, std::uint64_t seed) {
  const std::vector<std::int64_t> sizes = ragged_sizes(a.size(1), 4, seed);
  const std::vector<Tensor> left = split(a, 1, sizes);
  const std::vector<Tensor> right = split(b, 0, sizes);
  Sum total = Sum::zero({a.size(0), b.size(1)});
  for (std::size_t i = 0; i < sizes.size(); ++i)
    total = (total + Sum::matmul(left[i], right[i])).folded();
  return total;
}

TEST_CASE("a sum that is folded again and again is the exact sum") {
  std::uint64_t seed = 0;
  for (const std::string& kind : data_kinds()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      for (const Shape& mkn : {Shape{1, 1, 1}, {3, 0, 2}, {7, 38, 5}, {2, 411, 3}}) {
        INFO(kind, " ", to_string(dtype), " ", to_string(mkn));
        const auto [a, b] = hard_operands(kind, mkn, dtype, ++seed);
        const Sum total = folded_in_pieces(a, b, seed);
        CHECK(same_bits(total.round(DType::f32), exact_matmul(a, b, DType::f32)));
        CHECK(same_bits(total.round(DType::bf16), exact_matmul(a, b, DType::bf16)));
        CHECK(same_bits(Sum::over(a, {1}).folded().round(dtype, {.divisor = 3}),
                        exact_row_sums(a, dtype, 3)));
      }
    }
  }
}

TEST_CASE("a fold keeps parts that lie hundreds of bits apart") {
  // Each is taken out again, from the top, so that every part has its turn to decide the result.
  std::vector<double> parts;
  for (int exponent = 120; exponent >= -120; exponent -= 30)
    parts.push_back(std::ldexp(exponent % 60 == 0 ? 1.375 : -1.625, exponent));
  Sum total = Sum::over(Tensor({std::ssize(parts)}, parts), {0}).folded();
  for (const double part : parts) {
    CHECK(total.round(DType::f32).item() == part);
    total = (total + Sum(full({}, -part))).folded();
  }
  CHECK(same_bits(total.round(DType::f32), zeros({})));
}

TEST_CASE("a fold keeps products that no f32 can hold") {
  const Tensor huge = full({}, 0x1p120);
  const Tensor tiny = full({}, 0x1p-140);
  const Sum tie = Sum(ones({})) + Sum(full({}, 0x1p-24));
  const Sum total = (Sum::product(huge, huge) + tie + Sum::product(tiny, tiny)).folded();
  CHECK(total.round(DType::f32).item() == INFINITY);
  CHECK((total + Sum::product(huge, -huge)).round(DType::f32).item() == 1 + 0x1p-23);
}

TEST_CASE("a fold keeps infinities, NaN and the sign of zero") {
  const Sum first = Sum(Tensor({5}, {INFINITY, INFINITY, NAN, -0.0, -INFINITY})).folded();
  const Sum second(Tensor({5}, {1, -INFINITY, 1, -0.0, -INFINITY}));
  CHECK(same_bits((first + second).folded().round(DType::f32),
                  Tensor({5}, {INFINITY, NAN, NAN, 0, -INFINITY})));
  const Tensor minus_zero = full({2}, -0.0);
  CHECK(same_bits(Sum::rounded(minus_zero).folded().round(DType::f32), minus_zero));
  CHECK(
      same_bits(Sum::product(full({2}, -0x1p-100), full({2}, 0x1p-100)).folded().round(DType::f32),
                minus_zero));
}

TEST_CASE("sums of nothing can be folded") {
  for (const Shape& shape : {Shape{}, {0}, {0, 3}, {3, 0}, {2, 3}}) {
    CAPTURE(to_string(shape));
    CHECK(same_bits(Sum::zero(shape).folded().round(DType::f32), zeros(shape)));
    CHECK(same_bits(Sum(ones(shape)).folded().round(DType::f32), ones(shape)));
  }
  CHECK(Sum::matmul(ones({0, 2}), ones({2, 3})).folded().round(DType::f32).shape() == Shape{0, 3});
}

TEST_CASE("views may come before a fold or after it, on any number of threads") {
  const auto [a, b] = hard_operands("wide", {40, 9, 12}, DType::f32, 1);
  const auto moved = [](const Sum& x) {
    return x.slice(0, {3, 39})
        .pad(0, 2, 41)
        .transpose()
        .scatter_add(0, {0, 2, 2, -1, 1, 0, 4, 4, 4, 1, 2, 0}, 5);
  };
  const Sum product = Sum::matmul(a, b);
  const Tensor expected = moved(product).round(DType::f32);
  for (const int threads : {1, 5}) {
    const ScopedOpThreads scope(threads);
    CHECK(same_bits(moved(product.folded()).round(DType::f32), expected));
    CHECK(same_bits(moved(product).folded().round(DType::f32), expected));
  }
}

TEST_CASE("padded rows land where they should, when padded, sliced or folded again") {
  const auto [a, b] = hard_operands("cancelling", {12, 9, 3}, DType::f32, 1);
  const Tensor product = reshape(exact_matmul(a, b, DType::f32), {6, 2, 3});
  for (const std::int64_t offset : {0, 1, 4}) {
    const Sum padded = Sum::matmul(a, b).reshape({6, 2, 3}).pad(0, offset, 11);
    const Tensor expected =
        concatenate({zeros({offset, 2, 3}), product, zeros({5 - offset, 2, 3})}, 0);
    CHECK(same_bits(padded.round(DType::f32), expected));
    CHECK(same_bits(padded.folded().round(DType::f32), expected));
    CHECK(same_bits(padded.pad(0, 2, 14).slice(0, {5, 12}).folded().round(DType::f32),
                    slice(expected, 0, {3, 10})));
    CHECK(same_bits(padded.transpose(0, 2).round(DType::f32), transpose(expected, 0, 2)));
  }
}

TEST_CASE("a fold lets go of the operands") {
  Sum total = Sum::zero({4, 4});
  std::weak_ptr<const std::byte> operand;
  {
    const Tensor x = normal({4, 50}, {.seed = 1});
    operand = x.buffer().data;
    total += Sum::matmul(x, transpose(x));
  }
  CHECK_FALSE(operand.expired());
  total = total.folded();
  CHECK(operand.expired());
}

TEST_CASE("a fold of f64 terms has f64 precision") {
  const Tensor x({2}, {1, 0x1p-40}, DType::f64);
  CHECK(Sum::over(x, {0}).folded().round(DType::f64).item() == 1 + 0x1p-40);
}

}  // namespace
}  // namespace goldshard::test
