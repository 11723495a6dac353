#pragma once

#include <cmath>
#include <numbers>

#include "judge/bounds/roundings.hpp"

// One element of a formula, and what rounding does to it.
namespace goldshard::bounds {

/// A true value, and what is known of a correct kernel's error in it.
struct Number {
  double value = 0;
  double worst = 0;
  double variance = 0;
  /// The parts of the variance that may be one error for the whole row, and for the whole tensor.
  double in_row = 0;
  double in_all = 0;
};

/// Any number of roundings in a row, which cost as little to apply as one.
struct Roundings {
  /// What they add to the worst case, and the factor by which they raise what it was.
  Rounding worst = {0};
  double growth = 1;
  Rounding stddev = {0};
  /// The chance that two elements make the same error.
  double alike = 0;

  /// The errors of f32 operations may be those of an approximation, which lean to one side.
  [[nodiscard]] static Roundings one(Rounding by = operation, double alike = 1) {
    constexpr double uniform = std::numbers::inv_sqrt3;
    return {by, 1 + by.unit, {uniform * by.unit, uniform * by.floor}, alike};
  }
  [[nodiscard]] Roundings then(const Roundings& next) const {
    const double own = stddev.unit * stddev.unit;
    const double more = next.stddev.unit * next.stddev.unit;
    return {
        {next.growth * worst.unit + next.worst.unit, next.growth * worst.floor + next.worst.floor},
        next.growth * growth,
        {std::sqrt(own + more), std::hypot(stddev.floor, next.stddev.floor)},
        own + more == 0 ? 1 : (alike * own + next.alike * more) / (own + more)};
  }
  bool operator==(const Roundings&) const = default;

  [[nodiscard]] Number operator()(const Number& x) const {
    const double size = std::abs(x.value) < HUGE_VAL ? std::abs(x.value) : 0;
    const double spread = stddev.unit * size + stddev.floor;
    return {x.value, growth * x.worst + (worst.unit * size + worst.floor),
            x.variance + spread * spread, x.in_row, x.in_all + alike * (spread * spread)};
  }
};

[[nodiscard]] inline Number rounded(const Number& x, Rounding by = operation, double alike = 1) {
  return Roundings::one(by, alike)(x);
}

/// How far an error reaches: so far that nothing beyond needs a thought.
[[nodiscard]] inline double reach(const Number& x) {
  const double likely = 5 * std::sqrt(x.variance);
  return likely < x.worst ? likely : x.worst;
}

}  // namespace goldshard::bounds
