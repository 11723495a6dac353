#pragma once

#include <algorithm>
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

template <int fraction_bits>
struct Float8 {
  static constexpr int fraction = fraction_bits;
  std::uint8_t bits;
};
using E4M3 = Float8<3>;
using E5M2 = Float8<2>;

/// Whether models and most ops can run in it.
[[nodiscard]] constexpr bool is_working_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}
[[nodiscard]] constexpr bool is_fp8(DType dtype) {
  return dtype == DType::f8e4m3 || dtype == DType::f8e5m2;
}
/// Whether it has no casts and no arithmetic.
[[nodiscard]] constexpr bool is_opaque(DType dtype) {
  return dtype == DType::f8e8m0 || dtype == DType::f4e2m1x2;
}

[[nodiscard]] constexpr double largest_finite(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::f8e4m3 ? 448 : 57344;
  if (dtype == DType::f16) return 65504;
  if (dtype == DType::bf16) return 0x1.fep127;
  return dtype == DType::f32 ? 0x1.fffffep127 : std::numeric_limits<double>::max();
}

/// Significant bits of a float dtype, the hidden one included.
[[nodiscard]] constexpr int precision(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::f8e4m3 ? 4 : 3;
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
[[nodiscard]] inline float widen(E5M2 x) {
  return widen(Half{static_cast<std::uint16_t>(x.bits << 8)});
}
[[nodiscard]] inline float widen(E4M3 x) {
  const int rest = x.bits & 0x7f;
  const int size = rest == 0x7f ? 0x7e00 : rest << 7;
  return 256 * widen(Half{static_cast<std::uint16_t>((x.bits & 0x80) << 8 | size)});
}

/// `x` cut to 13 bits, the last of which is set if anything was lost. Rounding that again, to 16
/// or 8 bits, gives what rounding `x` itself would. A plain cast would round twice. The cast here
/// is exact from 2^-137 up, and those formats make zero of anything smaller.
[[nodiscard]] inline float round_to_odd(double x) {
  constexpr std::uint64_t lost = (std::uint64_t{1} << (53 - 13)) - 1;
  const auto bits = std::bit_cast<std::uint64_t>(x);
  return static_cast<float>(std::bit_cast<double>((bits | ((bits & lost) + lost)) & ~lost));
}

/// `x`, rounded once to `To`: double, float, Half, BFloat16 or a Float8.
template <class To, class From>
[[nodiscard, gnu::always_inline]] inline To round_to(From x) {
  static_assert(std::is_floating_point_v<From>);
  if constexpr (std::is_floating_point_v<To>) {
    return canonical(static_cast<To>(x));
  } else if constexpr (std::is_same_v<From, double>) {
    return round_to<To>(round_to_odd(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    const auto bits = std::bit_cast<std::uint32_t>(canonical(x));
    return {static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
  } else if constexpr (sizeof(To) == 1) {  // The steps are those for Half, below.
    constexpr bool has_inf = std::is_same_v<To, E5M2>;
    constexpr std::uint32_t rebias = (127U - (has_inf ? 15 : 7)) << 23;
    constexpr int lost = 23 - To::fraction;
    constexpr float pivot = has_inf ? 0x1p7F : 0x1p14F;
    const auto bits = std::bit_cast<std::uint32_t>(x);
    const std::uint32_t rest = bits & 0x7fffffffU;
    const std::uint32_t normal =
        (rest - rebias + (1U << (lost - 1)) - 1 + ((rest >> lost) & 1U)) >> lost;
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::abs(x) + pivot) - std::bit_cast<std::uint32_t>(pivot);
    const std::uint32_t size =
        rest < rebias + (1U << 23) ? subnormal : std::min(normal, has_inf ? 0x7cU : 0x7fU);
    const bool is_nan = has_inf ? rest > 0x7f800000U : size == 0x7fU;
    return {static_cast<std::uint8_t>(is_nan ? (has_inf ? 0x7eU : 0x7fU)
                                             : ((bits >> 24) & 0x80U) | size)};
  } else {
    const auto bits = std::bit_cast<std::uint32_t>(x);
    const std::uint32_t rest = bits & 0x7fffffffU;
    const std::uint32_t normal = (rest - (112U << 23) + 0xfffU + ((rest >> 13) & 1U)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as f16's subnormals are, so this addition rounds for us.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::abs(x) + 0.5F) - (126U << 23);
    const std::uint32_t size = rest < (113U << 23) ? subnormal : std::min(normal, 0x7c00U);
    const std::uint32_t sign = (bits >> 16) & 0x8000U;
    // A mask, because g++ would turn a second choice on `rest` into branches.
    const std::uint32_t is_nan = 0U - ((0x7f800000U - rest) >> 31);
    return {static_cast<std::uint16_t>(((sign | size) & ~is_nan) | (0x7e00U & is_nan))};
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
template <int fraction>
[[nodiscard]] std::uint8_t bits_of(Float8<fraction> x) {
  return x.bits;
}

/// Calls `visit` with a value of the C++ type that stores the float type `dtype`.
template <class Visit>
decltype(auto) visit_float(DType dtype, Visit&& visit) {
  if (dtype == DType::f32) return visit(float{});
  if (dtype == DType::f16) return visit(Half{});
  if (dtype == DType::bf16) return visit(BFloat16{});
  if (dtype == DType::f8e4m3) return visit(E4M3{});
  if (dtype == DType::f8e5m2) return visit(E5M2{});
  return visit(double{});
}

}  // namespace goldshard
