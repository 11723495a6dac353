#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace goldshard {

/// A fixed-point number that is wide enough to add f32 values, and products of two, with no
/// rounding at all (Kulisch's long accumulator).
///
/// Limb i counts units of 2^(32 i - 320). Limbs have 64 bits, so carries can wait, and the
/// accumulators of several ranks add limb by limb.
class Accumulator {
 public:
  static constexpr int limb_count = 20;

  /// `x` must be a finite multiple of 2^-298, the smallest product of two f32s, and below 2^288.
  void add(double x);
  /// The same for many values, but faster. Overwrites them.
  void add_all(std::span<double> values);
  void add(const Accumulator& other);

  /// The total ÷ `divisor`, cut to 53 bits, the last of which is set if anything was lost.
  /// Rounding that to f32 or narrower gives the same as rounding the exact quotient.
  [[nodiscard]] double to_odd_double(std::int64_t divisor = 1) const;

 private:
  void carry();

  std::array<std::int64_t, limb_count> limbs_{};
};

/// sqrt(x), cut to 53 bits in the same way.
[[nodiscard]] double odd_sqrt(double x);

}  // namespace goldshard
