#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/double_double.hpp"
#include "core/rounding.hpp"

// The elementary functions as an argument reduction and a Taylor series, each written once for two
// number types. For an `x` that is an f32, the relative error is below 2^-43 with T = double and
// below 2^-90 with T = DoubleDouble. With T = double nothing branches, so loops vectorize.
//
// Arguments are clamped where no format of ours can tell the results apart any more.
namespace goldshard::series {

inline constexpr DoubleDouble ln2{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
inline constexpr DoubleDouble half_pi{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54};
inline constexpr DoubleDouble two_over_root_pi{0x1.20dd750429b6dp+0, 0x1.1ae3a914fed80p-56};

/// 2/π in pieces of 24 bits, so that the product of a piece and an f32 is exact in f64.
inline constexpr std::array two_over_pi{0xa2f983p-24,  0x6e4e44p-48,  0x1529fcp-72,  0x2757d1p-96,
                                        0xf534ddp-120, 0xc0db62p-144, 0x95993cp-168, 0x439041p-192,
                                        0xfe5163p-216, 0xabdebbp-240, 0xc561b7p-264};

/// How many terms `T` needs.
template <class T>
constexpr int terms(int for_double, int for_double_double) {
  return std::is_same_v<T, double> ? for_double : for_double_double;
}

/// The coefficients of a series that starts with 1, where number n is `ratio(n)` times the last.
template <class T, int Count>
constexpr std::array<T, Count> coefficients(auto ratio) {
  std::array<T, Count> result{};
  DoubleDouble coefficient = 1;
  for (int n = 0; n < Count; ++n) {
    result[n] = static_cast<T>(coefficient);
    coefficient = coefficient * ratio(DoubleDouble(n + 1));
  }
  return result;
}

/// (e^x - 1) / x = 1 + x/2! + x²/3! + ...
template <class T>
inline constexpr auto expm1_series = coefficients<T, terms<T>(11, 22)>([](DoubleDouble n) {
  return 1 / (n + 1);
});
/// atanh(x) / x = 1 + x²/3 + x⁴/5 + ...
template <class T>
inline constexpr auto atanh_series = coefficients<T, terms<T>(9, 20)>([](DoubleDouble n) {
  return (2 * n - 1) / (2 * n + 1);
});
/// erf(x) e^(x²) √π / 2x = 1 + 2x²/3 + (2x²)²/(3·5) + ..., whose terms do not cancel.
template <class T>
inline constexpr auto erf_series = coefficients<T, terms<T>(56, 82)>([](DoubleDouble n) {
  return 2 / (2 * n + 1);
});
/// sin(x) / x = 1 - x²/3! + x⁴/5! - ...
template <class T>
inline constexpr auto sin_series = coefficients<T, terms<T>(8, 14)>([](DoubleDouble n) {
  return -1 / (2 * n * (2 * n + 1));
});
/// cos(x) = 1 - x²/2! + x⁴/4! - ...
template <class T>
inline constexpr auto cos_series = coefficients<T, terms<T>(8, 14)>([](DoubleDouble n) {
  return -1 / (2 * n * (2 * n - 1));
});

/// a·b + c. The error bounds hold whether or not it is fused, so no final result depends on that.
template <class T, bool fused = false>
[[gnu::always_inline]] inline T multiply_add(T a, T b, T c) {
  if constexpr (fused) return std::fma(a, b, c);
  return a * b + c;
}

/// Horner's rule on the even and the odd powers, as two chains that the processor can overlap.
template <class T, bool fused, std::size_t Count>
[[gnu::always_inline]] inline T polynomial(const std::array<T, Count>& c, T x) {
  const T square = x * x;
  std::array<T, 2> chains{};
  chains[(Count - 1) % 2] = c[Count - 1];
  chains[(Count - 2) % 2] = c[Count - 2];
#pragma GCC unroll 64
  for (int n = static_cast<int>(Count) - 3; n >= 0; --n) {
    chains[n % 2] = multiply_add<T, fused>(chains[n % 2], square, c[n]);
  }
  return multiply_add<T, fused>(chains[1], x, chains[0]);
}

/// `x` with a magnitude of at most `limit`; a NaN stays one.
inline double clamp(double x, double limit) {
  return std::copysign(std::abs(x) > limit ? limit : std::abs(x), x);
}

/// Doubles near this one are the integers, and hold them in their lowest bits.
inline constexpr double integer_grid = 0x1.8p52;

/// 2^k for an integer k in [-1022, 1023].
inline double power_of_two(double k) {
  return std::bit_cast<double>(bits_of(k + (integer_grid + 1023)) << 52);
}

/// e^x = 2^k · (1 + rest).
template <class T>
struct Exponential {
  double k;
  T rest;
};

template <class T, bool fused = false>
[[gnu::always_inline]] inline Exponential<T> exponential(T x) {
  const double k = (static_cast<double>(x) * (1 / ln2.high) + integer_grid) - integer_grid;
  const T r = multiply_add<T, fused>(-k, static_cast<T>(ln2), x);  // |r| <= ln(2) / 2
  return {k, r * polynomial<T, fused>(expm1_series<T>, r)};
}

template <class T, bool fused = false>
[[gnu::always_inline]] inline T exp(double x) {
  const auto [k, rest] = exponential<T, fused>(clamp(x, 110));
  return (rest + 1) * power_of_two(k);
}

/// tanh(x) = (e^2x - 1) / (e^2x + 1), without the cancellation at small x.
template <class T, bool fused = false>
[[gnu::always_inline]] inline T tanh(double x) {
  const auto [k, rest] = exponential<T, fused>(2 * std::abs(clamp(x, 10)));
  const double scale = power_of_two(k);
  const T expm1 = multiply_add<T, fused>(rest, scale, scale - 1);
  return expm1 / (expm1 + 2) * std::copysign(1.0, x);
}

template <class T, bool fused = false>
[[gnu::always_inline]] inline T erf(double x) {
  x = clamp(x, 4);
  const double square = x * x;  // Exact.
  return exp<T, fused>(-square) * polynomial<T, fused>(erf_series<T>, square) *
         static_cast<T>(two_over_root_pi) * x;
}

/// log(2^k · m) = k·ln(2) + 2·atanh((m - 1) / (m + 1)), with m between √½ and √2.
/// `x` must not be a subnormal double, which no f32 is.
template <class T, bool fused = false>
[[gnu::always_inline]] inline T log(double x) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const std::uint64_t exponent = (bits_of(x) + (bits_of(1.0) - bits_of(0.7071))) >> 52;
  const double k = std::bit_cast<double>(bits_of(integer_grid) + exponent) - (integer_grid + 1023);
  const T m = std::bit_cast<double>(bits_of(x) - ((exponent - 1023) << 52));
  const T s = (m - 1) / (m + 1);
  const T result = k * static_cast<T>(ln2) + 2 * s * polynomial<T, fused>(atanh_series<T>, s * s);

  const double below = x == 0 ? -infinity : std::numeric_limits<double>::quiet_NaN();
  const T positive = x < infinity ? result : x;
  return x > 0 ? positive : below;
}

/// sin(x + quarters · π/2) for x >= 0.
///
/// x·2/π is added up piece by piece, and whole quarter turns move to `quarters` at once. A sum is
/// inexact only when later pieces are too small to cancel it, so `rest` keeps its relative
/// precision even at its least, which over all f32 is about 2^-30.
template <class T, bool fused = false>
[[gnu::always_inline]] inline T shifted_sin(double x, double quarters) {
  const auto drop_turns = [](double q) { return q - 4 * std::nearbyint(q * 0.25); };
  constexpr int pieces = terms<T>(9, 11);
  T rest = 0;
#pragma GCC unroll 16
  for (int i = 0; i < pieces; ++i) {
    rest = rest + drop_turns(x * two_over_pi[i]);
    const double whole = std::nearbyint(static_cast<double>(rest));
    rest = rest - whole;
    quarters += whole;
  }
  const T angle = rest * static_cast<T>(half_pi);  // |angle| <= π/4
  const T sine = angle * polynomial<T, fused>(sin_series<T>, angle * angle);
  const T cosine = polynomial<T, fused>(cos_series<T>, angle * angle);

  quarters = drop_turns(quarters - 0.5) + 0.5;  // -1, 0, 1 or 2.
  const T magnitude = std::abs(quarters) == 1 ? cosine : sine;
  return std::abs(quarters - 0.5) < 1 ? magnitude : -magnitude;
}

template <class T, bool fused = false>
[[gnu::always_inline]] inline T sin(double x) {
  return shifted_sin<T, fused>(std::abs(x), 0) * std::copysign(1.0, x);
}

template <class T, bool fused = false>
[[gnu::always_inline]] inline T cos(double x) {
  return shifted_sin<T, fused>(std::abs(x), 1);
}

}  // namespace goldshard::series
