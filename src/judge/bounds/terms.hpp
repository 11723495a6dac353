#pragma once

#include <algorithm>
#include <cmath>

#include "judge/bounds/sums.hpp"

// The errors of one sum, from what is known of its terms.
namespace goldshard::bounds {

// What the rules need to know of the terms of one sum. Each field is a sum over them.
struct Terms {
  double value = 0;
  double magnitude = 0;
  double squares = 0;
  // Their errors. Then the standard deviations, with signs: as if all were too large by the same
  // share, and as if what a row shares moved all one way.
  Number errors = {};
  double if_scaled = 0;
  double if_shifted = 0;
  // Not a sum: the largest running total.
  double peak = 0;
};

inline double signed_stddev(const Number& x) {
  return std::copysign(std::sqrt(x.variance), x.value);
}

// In the worst case n terms cost n - 1 roundings of their total magnitude. But roundings of either
// sign mostly cancel, and a few times the root of n holds (Higham and Mary 2019).
inline double summing_unit(double count, Rounding by) {
  return by.unit * std::min(count, 4 * std::sqrt(count));
}

// The sum is one of `sums` in its tensor.
inline Number total_of(const Terms& terms, double count, double sums) {
  const Rounding by = accumulation;
  Number total = terms.errors;
  total.value = terms.value;
  total.worst += summing_unit(count, by) * terms.magnitude;

  // Errors cancel no better than they would with those signs. By chance alone, such a sum stays
  // within three standard deviations.
  const double signed_sum = std::max(std::abs(terms.if_scaled), std::abs(terms.if_shifted));
  const double excess = signed_sum * signed_sum - 9 * total.variance;
  const double common = excess * total.in_all / total.variance;
  total.in_all += excess > 0 ? common : 0;
  total.variance += excess > 0 ? excess : 0;
  total.in_row += excess > 0 ? excess : 0;

  // Each step rounds the running total: a straight line to its peak, and a random walk about that.
  const double step = by.unit * by.unit / 3;
  const double peak = terms.peak * terms.peak;
  const double own = step * (count * (peak / 3 + terms.squares / 6) + terms.squares);
  total.variance += own + step * peak;
  total.in_all += own / sums + step * peak;
  return total;
}

// With `factors` in each term that may be rounded. Equal factors round alike, and then their errors
// add up as the result does. Parts that share a sign add up to the result too. The rest of them
// cancels, and has the size of the running total.
inline Number in_form(Number total, const Terms& terms, double count, double factors,
                      const SumForm& form) {
  const double result = terms.value * terms.value;
  const double part = std::max(terms.squares, terms.peak * terms.peak);
  // A running total's mean square is a third of the final one's.
  const double additions =
      static_cast<double>(form.parts - 1) + (form.has_narrow_total ? count / 3 : 0);
  const double sizes = factors * (terms.squares + result / 2) + additions * (result + part);
  const double variance = (form.rounding.unit * form.rounding.unit * sizes +
                           form.rounding.floor * form.rounding.floor * 2 * additions +
                           form.cut * form.cut * 2 * std::max(terms.squares, result)) /
                          3;
  total.variance += variance;
  total.worst += 8 * std::sqrt(variance);
  return total;
}

// An error that may be this large, to the same side everywhere.
inline Number leaning(Number x, double bound) {
  x.worst += bound;
  x.variance += bound * bound / 9;
  x.in_all += bound * bound / 9;
  return x;
}

}  // namespace goldshard::bounds
