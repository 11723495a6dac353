#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

// Turns ordinary values into hard ones. docs/tolerances.md lists the kinds.
namespace goldshard::cases {

/// The kinds of hard floats. The first, "normal", leaves values as they are.
[[nodiscard]] const std::vector<std::string>& kinds_of_floats();

/// The open interval in which an input's values must stay.
struct Domain {
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
};

/// `x` with values of that kind. Zeros, infinities and NaNs are taken to be structure, as in a mask
/// or a triangle, and stay. So does a value that would leave the domain.
///
/// Constants have the kind "varied". Integers have "repeated", "ends" and, for ascending offsets,
/// "empty_groups". Booleans have "false_rows", "true_rows", "false_start" and "true_start".
[[nodiscard]] Tensor hardened(const Tensor& x, const std::string& kind, std::uint64_t seed,
                              Domain domain = {});

}  // namespace goldshard::cases
