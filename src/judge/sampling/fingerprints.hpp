#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace goldshard::sampling {

/// Values of one run in f64, to be recognized among those of another. Two runs that add in other
/// orders agree to about 48 bits, and unrelated values seldom agree to 30.
class Fingerprints {
 public:
  static constexpr double tolerance = 0x1p-30;

  /// Zeros and values that are not finite are never found.
  explicit Fingerprints(std::span<const double> values);

  struct Matches {
    std::vector<std::int32_t> entries;  // Indices into the constructor's values, each at most once.
    std::vector<double>
        seen;  // For each, the element of `x` at which it was found, or NaN if several.
  };
  [[nodiscard]] Matches find(std::span<const double> x);
  /// Looks for `x[i + 1] / x[i]`, which a factor of the whole tensor does not change.
  [[nodiscard]] Matches find_ratios(std::span<const double> x);

 private:
  struct Entry {
    double value;
    std::int32_t next;    // In its bucket, or -1.
    std::uint32_t match;  // Its place in the last `Matches` that had it.
  };
  static constexpr std::size_t slots_each = 16;  // Of a bucket.
  [[nodiscard]] std::size_t slot(double value) const;
  void look(std::size_t bucket, double value, double seen, Matches& matches);
  template <class Key>
  Matches search(std::span<const double> x, const Key& key);

  std::vector<Entry> entries_;
  std::vector<std::int32_t> buckets_;
  std::vector<bool> taken_;  // For each slot.
};

}  // namespace goldshard::sampling
