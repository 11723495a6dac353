#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <goldshard/core/dtype.hpp>

// Monte Carlo arithmetic (Parker, 1997): code that runs in f64 gets random errors of the size that
// a kernel's roundings have. Their sizes are those of the op table's formulas.
namespace goldshard::sampling {

/// Where an error comes from. Each happens in a dtype, and some in a sum of so many terms.
enum class Source {
  /// Computing a value and storing it. A value that the dtype already holds stays as it is.
  storing,
  /// A constant may be held in the dtype, or with more digits.
  constant,
  /// A function reduces or scales its argument first. Integers stay, as domains end at them.
  argument,
  /// A function is found as the difference of two numbers near 1.
  near_one,
  /// The running total of a sum wanders, as if each term were that much off.
  terms,
  /// It also rises to the result.
  total,
  /// The same, where tensor cores cut each product short.
  product,
  /// An operand meets another algorithm.
  algorithm,
  /// An operand is cut to TF32.
  tf32,
};

struct Error {
  Source source;
  DType dtype;
  double terms = 0;
};

/// Of the errors of f32. f64 has 29 bits more, of which the true values lose two.
[[nodiscard]] inline double scale_of(DType dtype) {
  return dtype == DType::f64 ? 0x1p-27 : 1;
}

/// Values, and where they go once they are changed. That may be the same place.
struct Values {
  std::span<const double> from;
  double* to;
  /// The index of the first, if they are a block of a larger tensor.
  std::uint32_t first = 0;
};

/// Adds a sample of each of at least one error in turn, in one pass over memory. The same seed
/// gives the same ones.
void perturb(Values values, const std::vector<Error>& errors, std::uint32_t seed);

}  // namespace goldshard::sampling
