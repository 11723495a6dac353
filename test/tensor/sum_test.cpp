#include <array>
#include <cmath>
#include <random>

#include <goldshard/core/threads.hpp>
#include <goldshard/tensor/sum.hpp>

#include "support/checks.hpp"
#include "support/oracle.hpp"

namespace goldshard::test {
namespace {

constexpr std::array narrow_floats{DType::f32, DType::f16, DType::bf16};

// The same values, stored column by column.
Tensor column_major(const Tensor& x) {
  return transpose(clone(transpose(x)));
}

TEST_CASE("matmul with a bias is the exact sum, rounded once") {
  std::uint64_t seed = 0;
  for (const std::string& kind : data_kinds()) {
    for (const DType dtype : narrow_floats) {
      for (const Shape& mkn : {Shape{1, 1, 1}, {3, 0, 2}, {5, 3, 4}, {9, 38, 13}, {5, 411, 3}}) {
        INFO(kind, " ", to_string(dtype), " ", to_string(mkn));
        const auto [a, b] = hard_operands(kind, mkn, dtype, ++seed);
        const Tensor bias = cast(normal({mkn[2]}, {.seed = seed}), dtype);
        const Sum with_bias = Sum::matmul(a, b) + Sum(broadcast_to(bias, {mkn[0], mkn[2]}));
        CHECK(same_bits(with_bias.round(dtype), exact_matmul(a, b, dtype, bias)));
        for (const DType out : narrow_floats) {
          const Tensor expected = exact_matmul(a, b, out);
          CHECK(same_bits(Sum::matmul(a, b).round(out), expected));
          CHECK(same_bits(Sum::matmul(column_major(a), column_major(b)).round(out), expected));
          CHECK(same_bits(Sum::product(unsqueeze(a, 2), b, {1}).round(out), expected));
        }
      }
    }
  }
}

TEST_CASE("large products agree with the oracle on a sample, whatever the thread count") {
  for (const std::string kind : {"normal", "sparse", "cancelling"}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      CAPTURE(kind);
      const auto [a, b] = hard_operands(kind, {270, 30, 410}, dtype, 1);
      const ScopedOpThreads one(1);
      const Tensor product = Sum::matmul(a, b).round(DType::f32);
      const Tensor rows({3}, {0, 135, 269}, DType::i64);
      CHECK(same_bits(take(product, 0, rows), exact_matmul(take(a, 0, rows), b, DType::f32)));
      const ScopedOpThreads five(5);
      CHECK(same_bits(Sum::matmul(a, b).round(DType::f32), product));
      CHECK(same_bits(Sum::product(unsqueeze(a, 2), b, {1}).round(DType::f32), product));
    }
  }
}

TEST_CASE("sums and means over any axis are exact") {
  std::uint64_t seed = 0;
  for (const std::string& kind : data_kinds()) {
    for (const DType dtype : narrow_floats) {
      for (const int length : {1, 3, 6, 64, 1100}) {
        INFO(kind, " ", to_string(dtype), " ", length);
        const Tensor x = hard_operands(kind, {9, length, 1}, dtype, ++seed).first;
        CHECK(same_bits(sum(x, 1), exact_row_sums(x, dtype)));
        CHECK(same_bits(sum(clone(transpose(x)), 0), exact_row_sums(x, dtype)));
        CHECK(same_bits(mean(x, -1), exact_row_sums(x, dtype, length)));
        CHECK(same_bits(Sum::over(x, {1}).round(DType::f32), exact_row_sums(x, DType::f32)));
      }
    }
  }
  const Tensor long_row = hard_operands("cancelling", {1, 300'001, 1}, DType::f32, 1).first;
  CHECK(same_bits(sum(long_row, 1), exact_row_sums(long_row, DType::f32)));
}

TEST_CASE("a mean that lies exactly between two floats goes to the even one") {
  CHECK(mean(Tensor({3}, {2, 1, 3 * 0x1p-24})).item() == 1);
  CHECK(mean(Tensor({3}, {2, 1, 9 * 0x1p-24})).item() == 1 + 0x1p-22);
}

TEST_CASE("a sum is +0 when it is zero or empty, and -0 only when it underflows") {
  CHECK(same_bits(sum(Tensor({2}, {-0.0, -0.0})), zeros({})));
  CHECK(same_bits(sum(zeros({2, 0}), 1), zeros({2})));
  CHECK(same_bits(Sum(full({1}, -0.0)).round(DType::f32), zeros({1})));
  CHECK(
      same_bits(Sum::product(full({}, -1e-30), full({}, 1e-30)).round(DType::f32), full({}, -0.0)));
  const Sum kept = Sum::zero({1, 1}) + Sum::rounded(full({1}, -0.0)).reshape({1, 1});
  CHECK(same_bits(kept.round(DType::f32), full({1, 1}, -0.0)));
}

TEST_CASE("a root is taken of the unrounded sum") {
  const auto norm = [](const std::vector<double>& values) {
    const Tensor x({std::ssize(values)}, values);
    return Sum::product(x, x, {0}).round(DType::f32, {.square_root = true}).item();
  };
  CHECK(norm({3, 4, 12}) == 13);
  CHECK(norm({0, 0}) == 0);
  CHECK(norm({3 * 0x1p120, 4 * 0x1p120}) == 5 * 0x1p120);
  CHECK(norm({3 * 0x1p-149, 4 * 0x1p-149}) == 5 * 0x1p-149);
  // These squares add up to (1 + 2^-24)², whose root is a tie.
  CHECK(norm({1, 0x1p-12, 0x1p-12, 0x1p-24}) == 1);
  CHECK(norm({1, 0x1p-12, 0x1p-12, 0x1p-24, 0x1p-100}) == 1 + 0x1p-23);
  CHECK(std::isinf(norm({1, INFINITY})));
}

TEST_CASE("views move terms and round nothing") {
  for (const std::string kind : {"normal", "cancelling", "near-tie"}) {
    const auto [a, b] = hard_operands(kind, {6, 9, 8}, DType::f32, 3);
    const Sum terms = Sum::matmul(a, b);
    const Tensor y = exact_matmul(a, b, DType::f32);
    const auto rounded = [](const Sum& sum) { return sum.round(DType::f32); };
    CHECK(same_bits(rounded(terms.transpose()), transpose(y)));
    CHECK(
        same_bits(rounded(terms.reshape({2, 3, 8}).transpose()), transpose(reshape(y, {2, 3, 8}))));
    CHECK(same_bits(rounded(terms.reshape({3, 2, 2, 4}).transpose(0, 2)),
                    transpose(reshape(y, {3, 2, 2, 4}), 0, 2)));
    CHECK(same_bits(rounded(terms.slice(1, {2, 6}).slice(0, {1, 4})),
                    slice(slice(y, 1, {2, 6}), 0, {1, 4})));
    CHECK(
        same_bits(rounded(terms.pad(1, 3, 12)), concatenate({zeros({6, 3}), y, zeros({6, 1})}, 1)));

    // Rows 0 and 4 meet in one sum, as if their operands had been joined.
    const Tensor both = concatenate({slice(a, 0, {0, 1}), slice(a, 0, {4, 5})}, 1);
    CHECK(same_bits(rounded(terms.scatter_add(0, {2, -1, -1, 0, 2, -1}, 3)),
                    concatenate({slice(y, 0, {3, 4}), zeros({1, 8}),
                                 exact_matmul(both, concatenate({b, b}, 0), DType::f32)},
                                0)));
  }
}

TEST_CASE("any chain of views of a sum puts its elements where the tensor's views do") {
  std::mt19937 random(1);
  const auto below = [&](std::int64_t bound) {
    return static_cast<std::int64_t>(random() % bound);
  };
  for (int chain = 0; chain < 200; ++chain) {
    CAPTURE(chain);
    const auto [a, b] = hard_operands("cancelling", {6, 9, 10}, DType::f32, chain);
    Sum terms = Sum::matmul(a, b).reshape({3, 4, 5});
    Tensor y = reshape(exact_matmul(a, b, DType::f32), {3, 4, 5});
    for (int view = 0; view < 6; ++view) {
      const int axis = static_cast<int>(below(3));
      const std::int64_t size = y.size(axis);
      const std::int64_t kind = below(4);
      if (kind == 0) {
        terms = terms.transpose(axis, (axis + 1) % 3);
        y = transpose(y, axis, (axis + 1) % 3);
      } else if (kind == 1) {
        y = reshape(y, {y.size(2), y.size(0), y.size(1)});
        terms = terms.reshape(y.shape());
      } else if (kind == 2) {
        const std::int64_t begin = below(size);
        const Range part{begin, begin + 1 + below(size - begin)};
        terms = terms.slice(axis, part);
        y = slice(y, axis, part);
      } else {
        const Tensor gap = zeros(slice(y, axis, {0, 1}).shape());
        terms = terms.pad(axis, 1, size + 3);
        y = concatenate({gap, y, gap, gap}, axis);
      }
    }
    CHECK(same_bits(terms.round(DType::f32), y));
  }
}

TEST_CASE("each matrix of a batch is multiplied on its own") {
  const Tensor a = transpose(normal({2, 5, 3, 7}, {.seed = 1}), 1, 2);
  const Tensor b = normal({2, 3, 7, 4}, {.seed = 2});
  const auto matrix = [](const Tensor& x, int i) {
    return take(reshape(x, {6, x.size(2), x.size(3)}), 0, full({}, i, DType::i64));
  };
  const Tensor y = matmul(a, b);
  for (int i = 0; i < 6; ++i)
    CHECK(same_bits(matrix(y, i), exact_matmul(matrix(a, i), matrix(b, i), DType::f32)));
  CHECK(same_bits(Sum::matmul(a, b).transpose().round(DType::f32), transpose(y)));
}

TEST_CASE("a masked addend is absent, not zero") {
  const Tensor lower({2, 2}, {1, 0, 1, 1}, DType::boolean);
  const Tensor a({2, 2}, {2, NAN, 3, 4});
  CHECK(
      same_bits(Sum::masked_matmul(a, Tensor({2, 2}, {1, 1, INFINITY, 5}), lower).round(DType::f32),
                Tensor({2, 2}, {2, 2, INFINITY, 23})));
  CHECK(same_bits(Sum::masked_matmul(a, ones({2, 1}), lower).round(DType::f32),
                  Tensor({2, 1}, {2, 7})));
}

TEST_CASE("matmul_flops counts products when they are evaluated") {
  const std::int64_t before = matmul_flops();
  const Sum lazy = Sum::matmul(ones({2, 3}), ones({3, 5}));
  CHECK(matmul_flops() == before);
  (void)lazy.round(DType::f32);
  CHECK(matmul_flops() == before + 60);
}

TEST_CASE("sums refuse what they cannot do") {
  CHECK_REFUSES(matmul(ones({2, 3}), ones({4, 5})), "cannot multiply f32[2, 3] by f32[4, 5]");
  CHECK_REFUSES(Sum(ones({2})) + Sum(ones({3})), "cannot add shapes [2] and [3]");
  CHECK_REFUSES(Sum(arange(3)), "needs a float tensor");
  CHECK_REFUSES(Sum::over(ones({2, 2}), {1, -1}), "listed twice");
  CHECK_REFUSES(Sum(ones({2}, DType::f64)).round(DType::f32), "f64");
  CHECK_REFUSES(mean(ones({0})), "empty");
}

}  // namespace
}  // namespace goldshard::test
