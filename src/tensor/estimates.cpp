#include "tensor/estimates.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/indexing.hpp"
#include "core/vectorized.hpp"

namespace goldshard {
namespace {

std::vector<Range> cut(Range range, std::int64_t parts, std::int64_t multiple) {
  const std::int64_t step = ceil_div(ceil_div(range.size(), parts), multiple) * multiple;
  std::vector<Range> pieces;
  for (std::int64_t begin = range.begin; begin < range.end; begin += step) {
    pieces.push_back({begin, std::min(begin + step, range.end)});
  }
  return pieces;
}

}  // namespace

std::vector<Tile> cut_into_tiles(const Tile& area, std::int64_t cost, int threads,
                                 LargestTile most) {
  constexpr std::int64_t work_for_a_thread = 1 << 18;
  if (area.size() == 0) return {};

  std::int64_t down = ceil_div(area.rows.size(), most.rows);
  std::int64_t across = ceil_div(area.size(), down * most.elements);
  const std::int64_t wanted =
      std::min<std::int64_t>(threads, area.size() * cost / work_for_a_thread);
  // Each tile reads its rows of one operand and its columns of the other, so squares are cheapest.
  while (down * across < wanted) {
    ++(area.rows.size() / down > area.columns.size() / across ? down : across);
  }

  // With only a few tiles, an odd one would leave threads idle.
  while (wanted == threads && down * across < 4 * threads && down * across % threads != 0) ++across;

  // The matmul kernels work on blocks that divide 8 × 24.
  std::vector<Tile> tiles;
  for (const Range columns : cut(area.columns, across, 24)) {
    for (const Range rows : cut(area.rows, down, 8)) tiles.push_back({rows, columns});
  }
  return tiles;
}

double* Estimates::values() {
  if (double* memory = claim_if_blank()) std::fill_n(memory, 2 * size_, 0.0);
  return values_;
}

double* Estimates::claim_if_blank() {
  return std::exchange(blank_, false) ? values_ : nullptr;
}

void Estimates::add(std::int64_t offset, std::int64_t count, const double* values,
                    const double* bounds) {
  double* totals = this->values() + offset;
  double* total_bounds = this->bounds() + offset;
  for_each_index({0, count}, [=](std::int64_t i) {
    total_bounds[i] += bounds[i] + std::abs(add_and_lose(totals[i], values[i]));
  });
}

void Estimates::add(std::int64_t offset, std::int64_t count, const double* values) {
  double* totals = this->values() + offset;
  double* total_bounds = this->bounds() + offset;
  for_each_index({0, count}, [=](std::int64_t i) {
    total_bounds[i] += std::abs(add_and_lose(totals[i], values[i]));
  });
}

}  // namespace goldshard
