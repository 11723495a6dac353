#pragma once

#include "judge/bounds/sums.hpp"

namespace goldshard::bounds {

/// A tensor of sums, whose terms come one by one.
class RunningSums {
 public:
  explicit RunningSums(Shape shape);

  /// Gives each of the `sums` one more term, from `first` on. Terms that are exactly 0 count only
  /// if `counts_zeros`.
  void add(Range sums, Bounded::Numbers terms, std::int64_t first, bool counts_zeros);
  /// Each index of the first axis has a term for every sum.
  void add_rows(const Bounded& terms);
  [[nodiscard]] Bounded totals(const SumForm& form) const;

 private:
  Shape shape_;
  // Arrays a power of two apart would compete for the same sets of the cache.
  std::int64_t stride_;
  std::vector<double> known_;  // An array for each thing that is known of the terms so far.
};

}  // namespace goldshard::bounds
