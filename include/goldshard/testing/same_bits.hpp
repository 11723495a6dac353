#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>

#include <goldshard/tensor/tensor.hpp>
#include <goldshard/testing/verdict.hpp>

namespace goldshard {

/// The number of steps from `a` to `b` through the values of `dtype`, to which both are first
/// rounded. -0 lies one step below +0, and a NaN is `UINT64_MAX` away from anything but itself.
[[nodiscard]] std::uint64_t ulp_distance(double a, double b, DType dtype = DType::f32);

/// An element whose bits differ.
struct Difference {
  std::int64_t index = 0;  ///< In row-major order.
  double actual = 0;
  double expected = 0;
  std::uint64_t ulps = 0;
};

/// What `same_bits` found.
struct BitComparison {
  /// Of the expected tensor.
  Shape shape = {};
  DType dtype = DType::f32;
  std::int64_t elements = 0;

  /// How many elements differ; all of them after a `mismatch`.
  std::int64_t differing = 0;
  std::uint64_t max_ulps = 0;
  std::optional<Difference> first = {};
  /// Says so if the shapes or dtypes differ, in which case no element was compared.
  std::string mismatch = {};

  /// False by default too, since the one element of a scalar is then not counted.
  explicit operator bool() const {
    return elements == numel(shape) && differing == 0 && mismatch.empty();
  }
  template <detail::AssertionResult Result>
  operator Result() const {  // NOLINT(google-explicit-constructor)
    return Result(static_cast<bool>(*this)) << *this;
  }
};

/// "1 of 6 elements of f32[2, 3] differs; the first, at [1, 0], is 4.0000005 instead of 4 (1 ulp)".
[[nodiscard]] std::string to_string(const BitComparison& comparison);
std::ostream& operator<<(std::ostream& out, const BitComparison& comparison);

/// True if both have the same shape, dtype and bits: -0 is not +0, and a NaN equals itself.
/// Two empty tensors are compared by shape and dtype, since a rank's shard may be empty.
/// A failed `CHECK(same_bits(a, b))` or `EXPECT_TRUE(same_bits(a, b))` says where and how much.
[[nodiscard]] BitComparison same_bits(const Tensor& actual, const Tensor& expected);

}  // namespace goldshard
