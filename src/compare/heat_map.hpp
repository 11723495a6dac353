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
  /// Where shards begin and end, as fractions of the height and of the width.
  std::vector<double> row_edges = {};
  std::vector<double> column_edges = {};
};

[[nodiscard]] HeatMap heat_map(const std::vector<Evidence>& ranks);

}  // namespace goldshard
