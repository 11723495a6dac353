// `tensor_core_dot` for a row of results at a time, in loops without branches. Exponents are held
// as powers of two, so that adding them is a multiplication, and a zero's is 0.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "nn/tensor_core.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

constexpr std::int64_t core_rows = 64;
constexpr std::int64_t core_columns = 64;
constexpr std::int64_t longest_core_block = 32;
using CoreRow = std::array<double, core_columns>;

// Some rows of a, some columns of b, and their part of c, which becomes the result.
struct CoreTile {
  const float* a;
  const float* b;
  float* c;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  std::int64_t width;
};

// It clamps the bits: for doubles, g++ makes comparisons and blends that take twice the time.
double power_of(double x, double least) {
  const auto bits = [](double y) { return std::bit_cast<std::int64_t>(y); };
  const std::int64_t power = bits(x) & 0x7ff0000000000000;
  return std::bit_cast<double>(std::min(std::max(power, bits(least)), bits(0x1p128)));
}

double inverse_of_power(double power) {
  return std::bit_cast<double>(0x7fe0000000000000U - bits_of(power));
}

void run_tile(const TensorCore& core, DType operands, const CoreTile& tile) {
  const double least_operand = std::ldexp(1.0, least_normal_exponent(operands));
  const double least_result = std::ldexp(1.0, least_normal_exponent(core.result));
  const double least_top = std::ldexp(1.0, core.least_exponent);
  const double aligned_unit = std::ldexp(1.0, -core.aligned_bits);
  const double result_unit = std::ldexp(1.0, -core.result_bits);
  const double largest = largest_finite(core.result);
  const bool rounds = core.result == DType::f16;
  const auto weight = [](double x, double least) { return x == 0 ? 0 : power_of(x, least); };

  std::array<CoreRow, core_rows> sums{};
  for (std::int64_t i = 0; i < tile.rows; ++i)
    std::copy_n(tile.c + i * tile.width, tile.columns, sums[i].begin());
  std::array<CoreRow, longest_core_block> b{};
  std::array<CoreRow, longest_core_block> b_powers{};
  for (std::int64_t first = 0; first < tile.depth; first += core.block) {
    const std::int64_t count = std::min(core.block, tile.depth - first);
    for (std::int64_t k = 0; k < count; ++k) {
      std::copy_n(tile.b + (first + k) * tile.width, tile.columns, b[k].begin());
      for (int j = 0; j < core_columns; ++j) b_powers[k][j] = weight(b[k][j], least_operand);
    }
    for (std::int64_t i = 0; i < tile.rows; ++i) {
      const float* a = tile.a + i * tile.depth + first;
      CoreRow& c = sums[i];
      CoreRow top;
      for (int j = 0; j < core_columns; ++j)
        top[j] = std::max(weight(c[j], least_result), least_top);
      for (std::int64_t k = 0; k < count; ++k) {
        const double power = weight(a[k], least_operand);
#pragma GCC unroll 8
        for (int j = 0; j < core_columns; ++j) top[j] = std::max(power * b_powers[k][j], top[j]);
      }
      CoreRow scale;
      CoreRow units;
      for (int j = 0; j < core_columns; ++j) {
        scale[j] = inverse_of_power(top[j] * aligned_unit);
        units[j] = 0.0 + std::trunc(c[j] * scale[j]);
      }
      for (std::int64_t k = 0; k < count; ++k) {
        const double factor = a[k];
#pragma GCC unroll 8
        for (int j = 0; j < core_columns; ++j) units[j] += std::trunc(factor * b[k][j] * scale[j]);
      }
      for (int j = 0; j < core_columns; ++j) {
        const double sum = units[j] * (top[j] * aligned_unit);
        const double place = power_of(sum, least_result) * result_unit;
        const double places = sum * inverse_of_power(place);
        const double kept = place * (rounds ? std::nearbyint(places) : std::trunc(places));
        c[j] = std::abs(kept) > largest ? kept * HUGE_VAL : kept;
      }
    }
  }
  for (std::int64_t i = 0; i < tile.rows; ++i) {
    for (std::int64_t j = 0; j < tile.columns; ++j)
      tile.c[i * tile.width + j] = round_to<float>(sums[i][j]);
  }
}

}  // namespace

Tensor tensor_core_product(const TensorCore& core, const Tensor& a, const Tensor& b,
                           const Tensor& c) {
  if (c.numel() == 0 || a.size(-1) == 0) return c;
  const Tensor left = contiguous(cast(a, DType::f32));
  const Tensor right = contiguous(cast(b, DType::f32));
  const Tensor start = contiguous(cast(c, DType::f32));
  const Fresh<float> out = allocate<float>(c.shape());
  std::copy_n(data_of<float>(start), c.numel(), out.data);

  const std::int64_t depth = a.size(-1);
  const std::int64_t width = b.size(-1);
  const std::int64_t batches = b.numel() / depth / width;
  const std::int64_t rows = c.numel() / width / batches;  // One b serves all of a's batches.
  const Shape tiles{batches, ceil_div(rows, core_rows), ceil_div(width, core_columns)};
  parallel_for(numel(tiles), 1, [&](Range one) {
    const Shape at = coordinates(tiles, one.begin);
    const std::int64_t row = at[0] * rows + at[1] * core_rows;
    const std::int64_t column = at[2] * core_columns;
    const CoreTile tile{data_of<float>(left) + row * depth,
                        data_of<float>(right) + at[0] * depth * width + column,
                        out.data + row * width + column,
                        std::min(core_rows, rows - at[1] * core_rows),
                        std::min(core_columns, width - column),
                        depth,
                        width};
    // Plain x86-64 has no instruction that truncates.
    vectorized([&] { run_tile(core, a.dtype(), tile); });
  });
  return cast(out.tensor, core.result);
}

}  // namespace goldshard
