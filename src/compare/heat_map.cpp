#include "compare/heat_map.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "core/indexing.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

constexpr std::int64_t max_cells = 128;  // On each side.

// The edges of the shards on `axis`, which is repeated `repeats` times within the map, and whose
// indices are `stride` apart there.
void add_edges(std::set<std::int64_t>& edges, const Slice& slice, int axis, std::int64_t repeats,
               std::int64_t stride) {
  const std::int64_t size = slice.global_shape()[axis];
  for (const Range range : slice.ranges(axis)) {
    for (std::int64_t i = 0; i < repeats && range.size() < size; ++i)
      edges.insert({(i * size + range.begin) * stride, (i * size + range.end) * stride});
  }
}

bool holds(const Slice& slice, const Shape& element) {
  for (int axis = 0; axis < std::ssize(element); ++axis) {
    const std::vector<Range>& ranges = slice.ranges(axis);
    const auto has_it = [&](Range range) { return range.contains(element[axis]); };
    if (std::none_of(ranges.begin(), ranges.end(), has_it)) return false;
  }
  return true;
}

}  // namespace

HeatMap heat_map(const std::vector<Evidence>& ranks) {
  const Shape& shape = ranks.at(0).slice.global_shape();
  const auto ndim = static_cast<int>(shape.size());
  const std::int64_t width = ndim == 0 ? 1 : shape.back();
  const std::int64_t height = numel(shape) / width;
  HeatMap map{shape, std::min(height, max_cells), std::min(width, max_cells)};
  map.ratios.assign(map.rows * map.columns, -1);
  std::set<std::int64_t> row_edges{0, height};
  std::set<std::int64_t> column_edges{0, width};
  for (const Evidence& rank : ranks) {
    const auto ratio = [limit = element_limit(rank.actual.numel())](double x, double wanted,
                                                                    double peak) {
      const double value = x == wanted ? 0 : std::abs(x - wanted) / (limit * peak);
      return value < 1e30 ? value : 1e30;
    };
    const Tensor ratios =
        arrays::pointwise(ratio, rank.actual, rank.expected.value, rank.expected.peak);
    const float* values = data_of<float>(ratios);
    arrays::for_each_element(rank.slice, [&](std::int64_t local, std::int64_t global) {
      float& cell = map.ratios[global / width * map.rows / height * map.columns +
                               global % width * map.columns / width];
      cell = std::max(cell, values[local]);
    });
    if (ndim > 0) add_edges(column_edges, rank.slice, ndim - 1, 1, 1);
    if (ndim > 1) add_edges(row_edges, rank.slice, 0, 1, height / shape[0]);
    if (ndim > 2 && shape[0] <= max_cells / 8)
      add_edges(row_edges, rank.slice, 1, shape[0], height / shape[0] / shape[1]);
  }
  map.row_edges.assign(row_edges.begin(), row_edges.end());
  map.column_edges.assign(column_edges.begin(), column_edges.end());
  for (const std::int64_t row : std::span(map.row_edges).first(row_edges.size() - 1)) {
    for (const std::int64_t column : std::span(map.column_edges).first(column_edges.size() - 1)) {
      std::vector<int>& holders = map.holders.emplace_back();
      for (const Evidence& rank : ranks) {
        if (holds(rank.slice, coordinates(shape, row * width + column)))
          holders.push_back(rank.rank);
      }
    }
  }
  return map;
}

}  // namespace goldshard
