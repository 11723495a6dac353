#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <goldshard/tensor/sum.hpp>

#include "tensor/term.hpp"

namespace goldshard {

/// The steps that turn terms into correctly rounded elements (Ziv's strategy):
///
/// 1. `estimate` a tile in f64, with error bounds.
/// 2. `decide` each element whose whole interval rounds to one value. Nearly all do.
/// 3. Add the rest `exactly`, and `settle` them.
///
/// Estimates and exact totals both add across ranks, which is all that a distributed sum needs.
class Rounder {
 public:
  /// Elements are settled in batches of this many, which bounds the memory of their totals.
  static constexpr std::size_t batch_size = 4096;

  /// Will produce `area` of a sum that has `columns` columns.
  Rounder(Terms terms, std::int64_t columns, const Tile& area, DType dtype,
          const RoundOptions& options);

  /// Takes all the steps, for a sum whose terms are all here.
  void run_locally();

  /// Writes 2·tile.size() doubles, laid out as in `Estimates`. Any tile of the sum will do.
  void estimate(const Tile& tile, double* memory) const;
  /// Returns the indices, in the sum, of the elements that remain undecided. Overwrites `memory`.
  [[nodiscard]] std::vector<std::int64_t> decide(const Tile& tile, double* memory) const;
  /// Adds this rank's addends of any elements of the sum to `totals`.
  void add_exactly(std::span<const std::int64_t> indices, std::span<Accumulator> totals) const;
  void settle(std::span<const std::int64_t> indices, std::span<const Accumulator> totals) const;

  /// [area.rows, area.columns], complete once every element is decided or settled.
  [[nodiscard]] const Tensor& result() const { return result_; }

 private:
  [[nodiscard]] std::byte* place_of(std::int64_t index) const;
  void divide_and_root(std::int64_t size, double* memory) const;

  Terms terms_;
  std::int64_t columns_;
  Tile area_;
  const RoundOptions& options_;
  Tensor result_;
};

}  // namespace goldshard
