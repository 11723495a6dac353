#include <goldshard/testing/same_bits.hpp>

#include <cmath>
#include <limits>

#include <doctest/doctest.h>

#include <goldshard/tensor/views.hpp>

namespace goldshard {
namespace {

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

TEST_CASE("same_bits accepts equal tensors, however they lie in memory") {
  const Tensor x({2, 3}, {1, -0.0, not_a_number, inf, 5, 6});
  CHECK(same_bits(x, clone(x)));
  CHECK(same_bits(transpose(x), Tensor({3, 2}, {1, inf, -0.0, 5, not_a_number, 6})));
  CHECK(same_bits(zeros({2, 0}), zeros({2, 0})));
  CHECK(to_string(same_bits(x, x)) == "all 6 elements of f32[2, 3] have the same bits");
}

TEST_CASE("same_bits finds the first difference, the count and the worst") {
  const Tensor actual({2, 3}, {1, 2, 3, 4 + 0x1p-21, 5, 6 - 3 * 0x1p-21});
  const BitComparison result = same_bits(actual, Tensor({2, 3}, {1, 2, 3, 4, 5, 6}));
  CHECK_FALSE(result);
  CHECK(result.elements == 6);
  CHECK(result.differing == 2);
  CHECK(result.max_ulps == 3);
  REQUIRE(result.first);
  CHECK(result.first->index == 3);
  CHECK(result.first->actual == 4 + 0x1p-21);
  CHECK(result.first->expected == 4);
  CHECK(doctest::toString(result) ==
        "2 of 6 elements of f32[2, 3] differ; the first, at [1, 0], is 4.0000005 instead of 4 "
        "(1 ulp); the worst: 3 ulps");
}

TEST_CASE("same_bits tells -0 from +0") {
  CHECK_FALSE(same_bits(full({1}, -0.0), zeros({1})));
}

TEST_CASE("same_bits reports another shape or dtype, even of an empty tensor") {
  CHECK(to_string(same_bits(ones({2, 3}), ones({3, 2}))) == "got f32[2, 3] instead of f32[3, 2]");
  CHECK_FALSE(same_bits(zeros({4}, DType::i32), zeros({4})));
  CHECK_FALSE(same_bits(zeros({0, 1}), zeros({0, 2})));
}

TEST_CASE("ulp_distance counts the values in between") {
  CHECK(ulp_distance(1, 2) == 1 << 23);
  CHECK(ulp_distance(-1, -2, DType::bf16) == 1 << 7);
  CHECK(ulp_distance(65504, inf, DType::f16) == 1);
  CHECK(ulp_distance(std::nextafter(1.0, 0.0), 1, DType::f64) == 1);
  CHECK(ulp_distance(-0x1p-149, 0x1p-149) == 3);
  CHECK(ulp_distance(-128, 127, DType::i8) == 255);
  CHECK(ulp_distance(127, 128, DType::u8) == 1);
  CHECK(ulp_distance(not_a_number, not_a_number) == 0);
  CHECK(ulp_distance(not_a_number, inf) == UINT64_MAX);
}

}  // namespace
}  // namespace goldshard
