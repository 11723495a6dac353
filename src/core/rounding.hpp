#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include <goldshard/core/dtype.hpp>

// Conversions between the float formats: to nearest with ties to even, subnormals kept, and one
// NaN. They have no branches, so loops over them vectorize.
namespace goldshard {

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

/// Significant bits of a float dtype, the hidden one included.
[[nodiscard]] constexpr int precision(DType dtype) {
  return dtype == DType::bf16 ? 8 : dtype == DType::f16 ? 11 : dtype == DType::f32 ? 24 : 53;
}

/// Processors disagree on the sign and payload of a NaN, so every result passes through here.
template <class T>
[[nodiscard]] constexpr T canonical(T x) {
  return x == x ? x : std::numeric_limits<T>::quiet_NaN();  // NOLINT(misc-redundant-expression)
}

[[nodiscard]] inline float widen(float x) {
  return x;
}
[[nodiscard]] inline double widen(double x) {
  return x;
}
[[nodiscard]] inline float widen(BFloat16 x) {
  return std::bit_cast<float>(std::uint32_t{x.bits} << 16);
}
[[nodiscard]] inline float widen(Half x) {
  const std::uint32_t sign = (x.bits & 0x8000U) << 16;
  const std::uint32_t rest = x.bits & 0x7fffU;
  const std::uint32_t normal = (rest << 13) + ((rest >= 0x7c00U ? 224U : 112U) << 23);
  const float subnormal = static_cast<float>(static_cast<std::int32_t>(rest)) * 0x1p-24F;
  return std::bit_cast<float>(sign |
                              (rest < 0x400U ? std::bit_cast<std::uint32_t>(subnormal) : normal));
}

/// `x` cut to an f32 whose last bit is set if anything was lost. Rounding that again, to two or
/// more bits fewer, gives what rounding `x` itself would. A plain cast would round twice.
[[nodiscard]] inline float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const std::uint32_t too_far = std::abs(nearest) > std::abs(x) ? 1 : 0;
  const std::uint32_t inexact = nearest != x ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - too_far) | inexact);
}

/// `x`, rounded once to `To`: double, float, Half or BFloat16.
template <class To, class From>
[[nodiscard]] inline To round_to(From x) {
  static_assert(std::is_floating_point_v<From>);
  if constexpr (std::is_floating_point_v<To>) {
    return canonical(static_cast<To>(x));
  } else if constexpr (std::is_same_v<From, double>) {
    return round_to<To>(round_to_odd(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    const auto bits = std::bit_cast<std::uint32_t>(canonical(x));
    return {static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
  } else {
    const auto bits = std::bit_cast<std::uint32_t>(canonical(x));
    const std::uint32_t rest = bits & 0x7fffffffU;
    const std::uint32_t normal = (rest - (112U << 23) + 0xfffU + ((rest >> 13) & 1U)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as f16's subnormals are, so this addition rounds for us.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::abs(x) + 0.5F) - (126U << 23);
    const std::uint32_t special = rest > 0x7f800000U ? 0x7e00U : 0x7c00U;
    const std::uint32_t finite = rest < (113U << 23) ? subnormal : normal;
    const std::uint32_t sign = (bits >> 16) & 0x8000U;
    return {static_cast<std::uint16_t>(sign | (rest >= (143U << 23) ? special : finite))};
  }
}

[[nodiscard]] inline std::uint64_t bits_of(double x) {
  return std::bit_cast<std::uint64_t>(x);
}
[[nodiscard]] inline std::uint32_t bits_of(float x) {
  return std::bit_cast<std::uint32_t>(x);
}
[[nodiscard]] inline std::uint16_t bits_of(Half x) {
  return x.bits;
}
[[nodiscard]] inline std::uint16_t bits_of(BFloat16 x) {
  return x.bits;
}

/// Calls `visit` with a value of the C++ type that stores the float type `dtype`.
template <class Visit>
decltype(auto) visit_float(DType dtype, Visit&& visit) {
  if (dtype == DType::f32) return visit(float{});
  if (dtype == DType::f16) return visit(Half{});
  if (dtype == DType::bf16) return visit(BFloat16{});
  return visit(double{});
}

}  // namespace goldshard
