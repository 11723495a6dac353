#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/lanes.hpp"
#include "tensor/gemm.hpp"

// One row times a matrix, as in decoding. Each weight is used once, so packing it would cost more
// than the product. gemm_kernels.cpp inlines these loops for each instruction set.
namespace goldshard {

// For a `b` whose lines are arrays.
[[gnu::always_inline]] inline void dot_each_line(const double* row, const GemmChunk& chunk,
                                                 double* dots) {
  constexpr std::int64_t lanes = 16;
  const std::int64_t body = chunk.depth / lanes * lanes;
  for (std::int64_t j = 0; j < chunk.b.count; ++j) {
    const float* line = chunk.b.data + j * chunk.b.line_stride;
    std::array<Lanes, lanes / lane_count> products{};
    std::array<Lanes, lanes / lane_count> squares{};
    for (std::int64_t k = 0; k < body; k += lanes) {
      __builtin_prefetch(line + k + 512);
#pragma GCC unroll 4
      for (std::size_t v = 0; v < products.size(); ++v) {
        const float* four = line + k + v * lane_count;
        const Lanes values{four[0], four[1], four[2], four[3]};
        products[v] += load_lanes(row + k + v * lane_count) * values;
        squares[v] += values * values;
      }
    }
    double product = total_of((products[0] + products[1]) + (products[2] + products[3]));
    double square = total_of((squares[0] + squares[1]) + (squares[2] + squares[3]));
    for (std::int64_t k = body; k < chunk.depth; ++k) {
      product += row[k] * line[k];
      square += double{line[k]} * line[k];
    }
    dots[j] = product;
    chunk.b_squares[j] += square;
  }
}

// For a `b` whose steps are arrays. Taking several at once saves passes over the sums.
template <std::int64_t steps>
[[gnu::always_inline]] inline void add_steps(const double* row, const GemmChunk& chunk,
                                             std::int64_t first, double* __restrict dots) {
  double* __restrict squares = chunk.b_squares;
  const std::int64_t stride = chunk.b.step;
  const float* values = chunk.b.data + first * stride;
  for (std::int64_t j = 0, count = chunk.b.count; j < count; ++j) {
    double product = dots[j];
    double square = squares[j];
    for (std::int64_t k = 0; k < steps; ++k) {
      const double value = values[k * stride + j];
      product += row[first + k] * value;
      square += value * value;
    }
    dots[j] = product;
    squares[j] = square;
  }
}

[[gnu::always_inline]] inline void one_row_gemm(const GemmChunk& chunk) {
  std::vector<double> row(chunk.depth);
  if (chunk.a.step == 1) {
    std::copy_n(chunk.a.data, chunk.depth, row.data());
  } else {
    for (std::int64_t k = 0; k < chunk.depth; ++k) row[k] = chunk.a.data[k * chunk.a.step];
  }
  chunk.a_squares[0] += std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0);
  std::vector<double> dots(chunk.b.count);
  if (chunk.b.step == 1) {
    dot_each_line(row.data(), chunk, dots.data());
  } else {
    std::int64_t k = 0;
    for (; k + 6 <= chunk.depth; k += 6) add_steps<6>(row.data(), chunk, k, dots.data());
    for (; k < chunk.depth; ++k) add_steps<1>(row.data(), chunk, k, dots.data());
  }
  for (std::int64_t j = 0; j < chunk.b.count; ++j)
    chunk.product[j] = (chunk.overwrite ? 0 : chunk.product[j]) + dots[j];
}

}  // namespace goldshard
