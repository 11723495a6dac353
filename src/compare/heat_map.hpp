#pragma once

#include <cstdint>
#include <vector>

#include "judge/statistics/mismatch.hpp"

namespace goldshard {

/// Where a tensor is wrong. Its last axis runs across, and the others, flattened, run down.
struct HeatMap {
  Shape tensor_shape;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// For each cell, row by row, the worst error over tolerance on any rank; -1 if none has it.
  std::vector<float> ratios = {};
  /// Where shards begin, as rows and columns of the tensor. The last of each is its end.
  std::vector<std::int64_t> row_edges = {};
  std::vector<std::int64_t> column_edges = {};
  /// For each box between those edges, row by row, the ranks that hold its first element.
  std::vector<std::vector<int>> holders = {};
};

[[nodiscard]] HeatMap heat_map(const std::vector<Evidence>& ranks);

}  // namespace goldshard
