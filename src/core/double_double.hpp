#pragma once

// Arithmetic with about 104 bits, built from exact transformations of f64 operations (Dekker 1971).
// It uses +, -, * and / alone, so it gives the same bits everywhere, and at compile time too.
namespace goldshard {

/// The unevaluated sum of two doubles, of which `high` is the nearest double to the sum.
/// Operands must be finite, and below 2^995 in magnitude.
struct DoubleDouble {
  double high = 0;
  double low = 0;

  constexpr DoubleDouble() = default;
  constexpr DoubleDouble(double x) : high(x) {}  // NOLINT(google-explicit-constructor)
  constexpr DoubleDouble(double nearest, double rest) : high(nearest), low(rest) {}
  constexpr explicit operator double() const { return high; }

  [[nodiscard]] static constexpr DoubleDouble exact_sum(double a, double b) {
    const double sum = a + b;
    const double part_of_b = sum - a;
    return {sum, (a - (sum - part_of_b)) + (b - part_of_b)};
  }

  [[nodiscard]] static constexpr DoubleDouble exact_product(double a, double b) {
    // Halves have 26 bits, so their products are exact.
    const auto upper_half = [](double x) {
      const double spread = x * (0x1p27 + 1);
      return spread - (spread - x);
    };
    const double a1 = upper_half(a);
    const double b1 = upper_half(b);
    const double a2 = a - a1;
    const double b2 = b - b1;
    const double product = a * b;
    return {product, (a1 * b1 - product) + a1 * b2 + a2 * b1 + a2 * b2};
  }

  friend constexpr DoubleDouble operator-(DoubleDouble a) { return {-a.high, -a.low}; }

  friend constexpr DoubleDouble operator+(DoubleDouble a, DoubleDouble b) {
    const DoubleDouble highs = exact_sum(a.high, b.high);
    const DoubleDouble lows = exact_sum(a.low, b.low);
    const DoubleDouble most = exact_sum(highs.high, highs.low + lows.high);
    return exact_sum(most.high, most.low + lows.low);
  }

  friend constexpr DoubleDouble operator-(DoubleDouble a, DoubleDouble b) { return a + -b; }

  friend constexpr DoubleDouble operator*(DoubleDouble a, DoubleDouble b) {
    const DoubleDouble most = exact_product(a.high, b.high);
    return exact_sum(most.high, most.low + (a.high * b.low + a.low * b.high));
  }

  friend constexpr DoubleDouble operator/(DoubleDouble a, DoubleDouble b) {
    const double first = a.high / b.high;
    return exact_sum(first, (a - b * first).high / b.high);
  }
};

}  // namespace goldshard
