#pragma once

#include <cstdint>
#include <vector>

#include <goldshard/core/shape.hpp>

namespace goldshard {

/// The relative error of one f64 operation is at most this.
inline constexpr double unit_roundoff = 0x1p-53;

/// Knuth's TwoSum: adds `x` to `total`, and returns exactly what the rounding lost.
[[nodiscard]] inline double add_and_lose(double& total, double x) {
  const double before = total;
  total = before + x;
  const double taken = total - before;
  return (before - (total - taken)) + (x - taken);
}

/// A rectangle of a sum, seen as a matrix whose columns are its last axis.
struct Tile {
  Range rows;
  Range columns;

  [[nodiscard]] std::int64_t size() const { return rows.size() * columns.size(); }
};

struct LargestTile {
  std::int64_t rows = 256;
  std::int64_t elements = 100'000;
};

/// Cuts `area` into tiles that stay in cache, and into enough of them for `threads` threads if an
/// element takes about `cost` multiply-adds.
[[nodiscard]] std::vector<Tile> cut_into_tiles(const Tile& area, std::int64_t cost, int threads,
                                               LargestTile most = {});

/// Calls `visit(range, offset)` for each stretch of `tile` that has no gaps in a matrix of `width`
/// columns. `range` is its place in the matrix, and `offset` its place in the tile.
template <class Visit>
void for_each_stretch(const Tile& tile, std::int64_t width, Visit visit) {
  if (tile.columns.size() == width)
    return visit(Range{tile.rows.begin * width, tile.rows.end * width}, std::int64_t{0});
  for (std::int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    visit(Range{row * width + tile.columns.begin, row * width + tile.columns.end},
          (row - tile.rows.begin) * tile.columns.size());
  }
}

/// f64 values, each with a bound on its distance from the exact sum. It does not own its memory.
class Estimates {
 public:
  /// Starts at zero. `memory` has room for 2·size doubles: the values, then the bounds.
  Estimates(double* memory, std::int64_t size) : values_(memory), size_(size) {}

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] double* values();
  [[nodiscard]] double* bounds() { return values() + size_; }

  /// If nothing has been added yet, returns the memory, which the caller must then fill.
  [[nodiscard]] double* claim_if_blank();

  /// Adds to the `count` estimates from `offset` on. What these additions lose is measured and
  /// joins the bounds, so a bound stays 0 for as long as its value is exact.
  void add(std::int64_t offset, std::int64_t count, const double* values, const double* bounds);
  /// The same for values that are exact.
  void add(std::int64_t offset, std::int64_t count, const double* values);

 private:
  double* values_;
  std::int64_t size_;
  bool blank_ = true;  // Zeroing is put off, since a matmul would overwrite it anyway.
};

}  // namespace goldshard
