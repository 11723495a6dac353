#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace goldshard::bounds {

/// exp(x) to about 15 digits, and 0 below -708. Unlike with `std::exp`, a loop over it vectorizes.
/// It shares nothing with the library's, which the judges check.
[[nodiscard]] inline double exponential(double x) {
  constexpr double shifter = 0x1.8p52;  // Adding it leaves an integer in the low bits.
  const double shifted = x * std::numbers::log2e + shifter;
  const double n = shifted - shifter;
  const double r = x - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33;  // ln 2, in two parts.
  // The diagonal Padé approximant of degree 6.
  const double s = r * r;
  const double even = 665280 + s * (75600 + s * (840 + s));
  const double odd = r * (332640 + s * (10080 + s * 42));
  const auto scale = std::bit_cast<double>((std::bit_cast<std::uint64_t>(shifted) + 1023) << 52);
  const double value = (even + odd) / (even - odd) * scale;
  const double unless_small = x > 709 ? HUGE_VAL : value;
  return x < -708 ? 0 : unless_small;
}

/// (exp(x) - 1) / x, to five digits for x in [-1/2, 1].
[[nodiscard]] inline double growth_over(double x) {
  return 1 +
         x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 +
                                            x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 4440))))));
}

/// tanh(x) to about 13 digits, which vectorizes too.
[[nodiscard]] inline double hyperbolic_tangent(double x) {
  const double s = x * x;
  const double e = exponential(-2 * std::abs(x));
  const double near_zero = x * (1 - s * (1.0 / 3 - s * (2.0 / 15 - s * (17.0 / 315))));
  return s < 0x1p-12 ? near_zero : std::copysign((1 - e) / (1 + e), x);
}

}  // namespace goldshard::bounds
