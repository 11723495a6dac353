#pragma once

#include <string>
#include <vector>

#include "judge/bounds/sums.hpp"

// What other people's formulas need, beyond the steps of our own.

namespace goldshard::bounds {

/// A function of one element, by PyTorch's name. Throws InputError if there is none.
[[nodiscard]] Bounded function(const std::string& name, const Bounded& x);
[[nodiscard]] std::vector<std::string> function_names();
[[nodiscard]] Bounded power(const Bounded& base, const Bounded& exponent);
[[nodiscard]] Bounded maximum(const Bounded& a, const Bounded& b);

/// 1 where a > b and 0 elsewhere, with the chance that a kernel finds the opposite as its error.
[[nodiscard]] Bounded exceeds(const Bounded& a, const Bounded& b);
/// `a` where such a `condition` is 1, and `b` elsewhere.
[[nodiscard]] Bounded choose(const Bounded& condition, const Bounded& a, const Bounded& b);

/// `stored`, for a tensor that may be read along any axis later.
[[nodiscard]] Bounded written(const Bounded& x, DType dtype);
/// `x`, if its elements are copies of so many `sources`.
[[nodiscard]] Bounded copied(const Bounded& x, double sources);
/// `x`, if it comes from adding `constants` to values of `dtype`, and will be stored as that.
/// There is one for the whole, or one for each row.
[[nodiscard]] Bounded offset_by(const Bounded& x, const Bounded& constants, DType dtype);
/// Cut to the 11 bits of TF32.
[[nodiscard]] Bounded as_tf32(const Bounded& x);

/// `matmul`, following the errors of both operands in detail. They have the same batch axes.
[[nodiscard]] Bounded product(const Bounded& a, const Bounded& b);
/// Their `product`, if it is added up as `dtype` from so many `parts`.
[[nodiscard]] Bounded product_in_parts(const Bounded& a, const Bounded& b, DType dtype,
                                       double parts);

}  // namespace goldshard::bounds
