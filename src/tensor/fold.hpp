#pragma once

#include "tensor/term.hpp"

// A sum's exact totals, as a few f64s for each element that add up to them.

namespace goldshard {

/// What a fold keeps of nearly every element.
inline constexpr std::int64_t folded_bytes = 16;

/// One term with the exact total of `terms`, which keeps none of their operands. A product costs
/// about five times what rounding it does.
[[nodiscard]] TermPtr folded_term(Terms terms, const Shape& shape);

/// The same as a tensor f64 [planes, shape...], for travel. Only true f64 terms give a single
/// plane.
[[nodiscard]] Tensor folded_planes(Terms terms, const Shape& shape);
/// The way back, from several planes.
[[nodiscard]] TermPtr term_of_planes(const Tensor& planes);

}  // namespace goldshard
