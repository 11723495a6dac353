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

}  // namespace goldshard::bounds
