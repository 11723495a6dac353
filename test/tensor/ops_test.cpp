#include <bit>
#include <cfenv>
#include <cmath>

#include <goldshard/tensor/sum.hpp>

#include "core/rounding.hpp"
#include "support/checks.hpp"
#include "support/oracle.hpp"
#include "tensor/strided.hpp"

namespace goldshard::test {
namespace {

Tensor list(const std::vector<double>& values, DType dtype = DType::f32) {
  return {{std::ssize(values)}, values, dtype};
}

Tensor every_value(DType dtype) {
  return Tensor::from_buffer({65536}, dtype, arange(65536, DType::u16).buffer());
}

TEST_CASE("booleans go to and from a std::vector<bool>") {
  const std::vector<bool> mask{true, false, true};
  CHECK(same_bits(Tensor::from_vector({3}, mask), greater(list({1, -1, 2}), 0)));
  CHECK(list({3, 0, -0.5}).to_vector<bool>() == mask);
}

TEST_CASE("casts round once, at and around every tie of f16 and bf16") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const auto values = every_value(dtype).to_vector();
    std::vector<double> inputs;
    std::vector<double> expected;
    for (std::size_t i = 1; std::isfinite(values[i]); ++i) {
      const double below = values[i];
      const double above = values[i + 1];
      const double tie = below + (std::isinf(above) ? below - values[i - 1] : above - below) / 2;
      inputs.insert(inputs.end(),
                    {-below, std::nextafter(tie, 0), tie, std::nextafter(tie, INFINITY)});
      expected.insert(expected.end(), {-below, below, i % 2 == 0 ? below : above, above});
    }
    CHECK(list(inputs, dtype).to_vector() == expected);
  }
  CHECK(list({0x1p-24, 65504, 0x1p-25}, DType::f16).to_vector() ==
        std::vector<double>{0x1p-24, 65504, 0});
  const auto large =
      Tensor::from_vector({}, std::vector<std::int64_t>{(1LL << 60) + (1LL << 36) + 1});
  CHECK(cast(large, DType::f32).item() == 0x1p60 + 0x1p37);
}

TEST_CASE("arrays of f16 convert as single values do, whichever instructions the processor has") {
  const Tensor all = every_value(DType::f16);
  std::vector<float> wide;
  std::vector<float> near;  // Each value, and both sides of the tie above it.
  for (std::int64_t i = 0; i < all.numel(); ++i) {
    wide.push_back(canonical(widen(data_of<Half>(all)[i])));
    for (const std::uint32_t step : {0U, 0xfffU, 0x1000U, 0x1001U})
      near.push_back(std::bit_cast<float>(bits_of(widen(data_of<Half>(all)[i])) + step));
  }
  const Tensor wanted = Tensor::from_vector(all.shape(), wide);
  CHECK(same_bits(cast(all, DType::f32), wanted));
  CHECK(same_bits(Sum(all).round(DType::f32), Sum(wanted).round(DType::f32)));
  const Tensor narrow = cast(Tensor::from_vector({std::ssize(near)}, near), DType::f16);
  int wrong = 0;
  for (std::size_t i = 0; i < near.size(); ++i)
    wrong += data_of<Half>(narrow)[i].bits != round_to<Half>(near[i]).bits ? 1 : 0;
  CHECK(wrong == 0);
}

TEST_CASE("16-bit arithmetic is the exact result, rounded once") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor a = take(every_value(dtype), 0, random_integers({200'000}, 65536, {.seed = 1}));
    const Tensor b = take(every_value(dtype), 0, random_integers({200'000}, 65536, {.seed = 2}));
    const Tensor x = cast(a, DType::f64);
    const Tensor y = cast(b, DType::f64);
    CHECK(same_bits(a + b, cast(x + y, dtype)));
    CHECK(same_bits(a * b, cast(x * y, dtype)));
    CHECK(same_bits(a / b, cast(x / y, dtype)));
    CHECK(same_bits(sqrt(a), cast(sqrt(x), dtype)));
  }
}

TEST_CASE("special values follow the contract") {
  CHECK(same_bits(list({-0.0, 0.0}) + list({-0.0, -0.0}), list({-0.0, 0.0})));
  CHECK(same_bits(-list({0.0, -0.0}), list({-0.0, 0.0})));
  CHECK(same_bits(abs(list({-0.0, -2, 3})), list({0, 2, 3})));
  CHECK(same_bits(minimum(list({0.0, -0.0, NAN, 1}), list({-0.0, 0.0, 1, NAN})),
                  list({-0.0, -0.0, NAN, NAN})));
  CHECK(
      same_bits(maximum(list({0.0, -0.0, NAN, 1}), list({-0.0, 0.0, 1, 2})), list({0, 0, NAN, 2})));
  const Tensor nan = Tensor::from_buffer(
      {1}, DType::f32, Tensor::from_vector({1}, std::vector{0x7fc00000U}).buffer());
  CHECK(same_bits(list({0}) / 0, nan));
  CHECK(same_bits(sqrt(list({-1})), nan));
  CHECK(same_bits(-nan, nan));
}

TEST_CASE("the caller's rounding mode changes nothing, and is left as it was") {
  const Tensor x = normal({1000}, {.seed = 1});
  const Tensor expected = sum(x / 3);
  std::fesetround(FE_UPWARD);
  const Tensor actual = sum(x / 3);
  CHECK(std::fegetround() == FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  CHECK(same_bits(actual, expected));
}

TEST_CASE("integers wrap, and their division truncates") {
  CHECK(same_bits(list({100, -128}, DType::i8) + list({100, -1}, DType::i8),
                  list({-56, 127}, DType::i8)));
  CHECK(same_bits(list({7, -7}, DType::i32) / 2, list({3, -3}, DType::i32)));
  CHECK(sum(list({200, 100}, DType::u8)).item() == 44);
  CHECK(mean(list({-1, -2}, DType::i64)).item() == -1);
  CHECK(sum(list({1, 0, 1}, DType::boolean)).item() == 2);
  CHECK_REFUSES(mean(list({1, 0, 1}, DType::boolean)), "to a float type");
  CHECK_REFUSES(arange(2) / 0, "division by zero");
  CHECK_REFUSES(arange(2) * 0.5, "cast that to a float type");
  CHECK_REFUSES(list({300}, DType::u8), "300 does not fit u8");
}

TEST_CASE("max, min and argmax") {
  const Tensor x({2, 3}, {1, 5, 5, -0.0, 0.0, -3});
  CHECK(same_bits(max(x, 1), list({5, 0})));
  CHECK(same_bits(min(x, 0), list({-0.0, 0, -3})));
  CHECK(argmax(x, 1).to_vector<int>() == std::vector{1, 0});
  CHECK(argmax(list({1, NAN, 9, NAN}), 0).item() == 1);
  CHECK(same_bits(max(zeros({2, 0}), 1), full({2}, -INFINITY)));
  CHECK(min(zeros({0}, DType::i8), 0).item() == 127);
  CHECK(max(zeros({0}, DType::i16), 0).item() == -32768);
  CHECK(min(list({9, 200}, DType::u8), 0).item() == 9);
  CHECK(argmax(-abs(arange(1000, DType::f32) - 777), 0).item() == 777);
}

TEST_CASE("comparisons and select broadcast") {
  const Tensor lower = less_equal(arange(3), unsqueeze(arange(2), 1));
  CHECK(same_bits(select(lower, list({1, 2, 3}), -1), Tensor({2, 3}, {1, -1, -1, 1, 2, -1})));
  CHECK(any(lower));
  CHECK_FALSE(all(lower));
  CHECK(all(logical_or(lower, logical_not(lower))));
  CHECK_FALSE(any(logical_and(lower, logical_not(lower))));
  CHECK(is_finite(list({1, INFINITY, NAN})).to_vector<int>() == std::vector{1, 0, 0});
  CHECK(greater(list({1, 2, NAN}), 1).to_vector<int>() == std::vector{0, 1, 0});
  CHECK(same_bits(sigmoid(list({0, -200, 200})), list({0.5, 0, 1})));
  CHECK_REFUSES(ones({2}) + ones({3}), "[2] and [3] do not broadcast");
  CHECK_REFUSES(ones({2}) + ones({2}, DType::f16), "differ in dtype");
}

TEST_CASE("views") {
  const Tensor x = reshape(arange(24), {2, -1, 4});
  const Tensor view = slice(transpose(x, 0, 2), 1, {1, 3});
  CHECK(view.to_vector<int>() ==
        std::vector{4, 16, 8, 20, 5, 17, 9, 21, 6, 18, 10, 22, 7, 19, 11, 23});
  CHECK(take(x, 2, list({3, 0}, DType::i32)).to_vector<int>() ==
        std::vector{3, 0, 7, 4, 11, 8, 15, 12, 19, 16, 23, 20});
  CHECK(same_bits(concatenate(split(x, 1, {2, 0, 1}), 1), x));
  CHECK(same_bits(stack({arange(2), arange({5, 7})}, 1), Tensor({2, 2}, {0, 5, 1, 6}, DType::i64)));
  CHECK(to_string(list({0.1, -2})) == "f32[2] {0.1, -2}");
  CHECK_REFUSES(reshape(x, {5, -1}), "cannot infer");
  CHECK_REFUSES(take(x, 0, list({0, 2}, DType::i64)), "index 2 at position [1]");
  CHECK_REFUSES(Tensor({2, 2}, {1, 2, 3}), "needs 4 values, but 3");
}

TEST_CASE("shards of several ranges assemble to the global tensor") {
  const Tensor x = reshape(arange(12), {2, 6});
  const Slice first = Slice(x.shape()).with(1, {{0, 2}, {3, 5}});
  const Slice second = Slice(x.shape()).with(1, {{2, 3}, {5, 6}});
  CHECK(slice(x, second).to_vector<int>() == std::vector{2, 5, 8, 11});
  CHECK(same_bits(assemble({{slice(x, first), first}, {slice(x, second), second}}), x));
  CHECK_REFUSES(assemble({{slice(x, first), first}}), "no shard holds element [0, 2]");
  const Shard all{x, Slice(x.shape())};
  CHECK(same_bits(assemble({{slice(x, second), second}, all}), x));
  CHECK_REFUSES(assemble({all, {slice(x, second) + 1, second}}), "differ at element [0, 2]");
}

TEST_CASE("a random value depends on the key and the global index alone") {
  const RandomKey key{.seed = 3, .name = "w", .step = 2};
  const Tensor x = normal({200, 300}, key);
  const Slice part = Slice(x.shape()).with(0, Range{7, 90}).with(1, {{5, 9}, {200, 300}});
  CHECK(same_bits(normal(part, key), slice(x, part)));
  CHECK(std::abs(mean(x).item()) < 0.02);
  CHECK(mean(x * x).item() == doctest::Approx(1).epsilon(0.02));
  CHECK(mean(uniform(x.shape(), key)).item() == doctest::Approx(0.5).epsilon(0.01));
  for (const RandomKey& other :
       {RandomKey{4, "w", 2}, RandomKey{3, "v", 2}, RandomKey{3, "w", 1}}) {
    CHECK(std::abs(mean(x * normal(x.shape(), other)).item()) < 0.02);
  }
}

}  // namespace
}  // namespace goldshard::test
