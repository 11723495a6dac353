#include "tensor/rounder.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include <goldshard/core/threads.hpp>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "tensor/convert.hpp"
#include "tensor/scratch.hpp"

namespace goldshard {
namespace {

// Widens a bound to cover its own rounding errors and those of `value ± radius`. A bound of 0 stays
// 0, and any other is above 2^-500. An infinity or a NaN does not depend on the order of addition,
// and a finite radius leaves it as it is.
double radius(double value, double bound) {
  const auto least = [](double a, double b) { return a < b ? a : b; };
  return least(bound * 1.001 + least(std::abs(value) * (4 * unit_roundoff), bound * 0x1p900),
               0x1p900);
}

// The f32s of the two ends of each interval, of which the upper go to `out`. `open` is 0 where they
// are the same, and so is the result if all are. A narrower dtype rounds these again, so for it
// they are rounded to odd. The sum of a -0 and a radius of 0 is +0, as the contract wants.
template <bool to_odd>
std::uint32_t round_ends(std::int64_t count, const double* values, const double* bounds,
                         float* __restrict out, std::uint32_t* __restrict open) {
  const auto rounded = [](double x) { return to_odd ? round_to_odd(x) : static_cast<float>(x); };
  std::uint32_t any_open = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const double r = radius(values[i], bounds[i]);
    const float high = rounded(values[i] + r);
    out[i] = canonical(high);
    open[i] = bits_of(high) ^ bits_of(rounded((values[i] + 0.0) - r));
    any_open |= open[i];
  }
  return any_open;
}

// Rounding is monotonic: if both ends of an interval round alike, so does everything between.
bool is_decided(double value, double bound, DType dtype) {
  const double r = radius(value, bound);
  // e4m3 overflows to the same NaN on both sides.
  if (dtype == DType::f8e4m3 && std::isfinite(value) && r > largest_finite(dtype)) return false;
  return visit_float(dtype, [=]<class T>(T) {
    return bits_of(round_to<T>(value + r)) == bits_of(round_to<T>((value + 0.0) - r));
  });
}

void decide_stretch(Range stretch, const double* values, const double* bounds, std::byte* out,
                    DType dtype, std::vector<std::int64_t>& undecided) {
  constexpr std::int64_t block = 256;
  const bool is_f32 = dtype == DType::f32;
  const std::int64_t element_size = size_of(dtype);
  for (std::int64_t first = 0; first < stretch.size(); first += block) {
    const std::int64_t count = std::min(block, stretch.size() - first);
    std::array<std::uint32_t, block> open;
    std::array<float, block> odd;
    float* high = is_f32 ? reinterpret_cast<float*>(out) + first : odd.data();
    std::uint32_t any_open = 0;
    vectorized([&] {
      any_open = is_f32
                     ? round_ends<false>(count, values + first, bounds + first, high, open.data())
                     : round_ends<true>(count, values + first, bounds + first, high, open.data());
    });
    if (!is_f32) store(high, out + first * element_size, dtype, count);
    for (std::int64_t i = first; any_open != 0 && i < first + count; ++i) {
      if (open[i - first] != 0 && !is_decided(values[i], bounds[i], dtype))
        undecided.push_back(stretch.begin + i);
    }
  }
}

// Large tiles save reading a product's operands again. Where an element costs little, it matters
// more that the estimates stay in the second-level cache.
LargestTile largest_tile_for(const Tile& area, std::int64_t cost) {
  constexpr std::int64_t elements = 1 << 14;
  if (cost > 160) return {};
  return {std::max<std::int64_t>(cost < 64 ? 8 : 128, elements / (area.columns.size() + 1)),
          elements};
}

}  // namespace

Rounder::Rounder(Terms terms, std::int64_t columns, const Tile& area, DType dtype,
                 const RoundOptions& options)
    : terms_(std::move(terms)),
      columns_(columns),
      area_(area),
      options_(options),
      result_(uninitialized({area.rows.size(), area.columns.size()}, dtype)) {
  for (const TermPtr& term : terms_) term->prepare();
  // A matmul is fastest when it comes first and can overwrite the estimates. The order matters to
  // no exact result, and f64 sums keep theirs.
  if (dtype == DType::f64) return;
  std::stable_sort(terms_.begin(), terms_.end(), [](const TermPtr& a, const TermPtr& b) {
    return a->traits().cost > b->traits().cost;
  });
}

void Rounder::run_locally() {
  std::int64_t cost = 0;
  for (const TermPtr& term : terms_) cost += term->traits().cost;
  // An f64 result depends on the tiles, so for it they must not depend on the threads.
  const auto tiles = result_.dtype() == DType::f64
                         ? cut_into_tiles(area_, cost, 1)
                         : cut_into_tiles(area_, cost, op_threads(), largest_tile_for(area_, cost));
  parallel_for(std::ssize(tiles), 1, [&](Range range) {
    const Tile& tile = tiles[range.begin];
    const Scratch<double> memory(2 * tile.size());
    estimate(tile, memory.data());
    const std::vector<std::int64_t> undecided = decide(tile, memory.data());
    for (std::size_t first = 0; first < undecided.size(); first += batch_size) {
      const auto batch =
          std::span(undecided).subspan(first, std::min(batch_size, undecided.size() - first));
      std::vector<Accumulator> totals(batch.size());
      add_exactly(batch, totals);
      settle(batch, totals);
    }
  });
}

void Rounder::estimate(const Tile& tile, double* memory) const {
  Estimates estimates(memory, tile.size());
  for (const TermPtr& term : terms_) term->estimate(tile, estimates);
  (void)estimates.values();  // Zeroes the memory if no term has touched it.
}

std::vector<std::int64_t> Rounder::decide(const Tile& tile, double* memory) const {
  divide_and_root(tile.size(), memory);
  std::vector<std::int64_t> undecided;
  for_each_stretch(tile, columns_, [&](Range stretch, std::int64_t offset) {
    double* values = memory + offset;
    std::byte* out = place_of(stretch.begin);
    if (result_.dtype() != DType::f64)
      return decide_stretch(stretch, values, values + tile.size(), out, result_.dtype(), undecided);
    for (double& value : std::span(values, stretch.size())) value += 0.0;  // No -0.
    store(values, out, DType::f64, stretch.size());
  });
  return undecided;
}

void Rounder::add_exactly(std::span<const std::int64_t> indices,
                          std::span<Accumulator> totals) const {
  for (const TermPtr& term : terms_) term->add_exactly(indices, totals);
}

void Rounder::settle(std::span<const std::int64_t> indices,
                     std::span<const Accumulator> totals) const {
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const double quotient = totals[i].to_odd_double(options_.divisor);
    const double value = options_.square_root ? odd_sqrt(quotient) : quotient;
    store(&value, place_of(indices[i]), result_.dtype(), 1);
  }
}

std::byte* Rounder::place_of(std::int64_t index) const {
  const std::int64_t row = index / columns_ - area_.rows.begin;
  const std::int64_t column = index % columns_ - area_.columns.begin;
  auto* data = const_cast<std::byte*>(data_of<std::byte>(result_));
  return data + (row * area_.columns.size() + column) * size_of(result_.dtype());
}

void Rounder::divide_and_root(std::int64_t size, double* memory) const {
  double* values = memory;
  double* bounds = memory + size;
  if (options_.divisor != 1) {
    const auto divisor = static_cast<double>(options_.divisor);
    const double loss =
        std::has_single_bit(static_cast<std::uint64_t>(options_.divisor)) ? 0 : 2 * unit_roundoff;
    for (std::int64_t i = 0; i < size; ++i) {
      values[i] /= divisor;
      bounds[i] = bounds[i] / divisor + loss * std::abs(values[i]);
    }
  }
  for (std::int64_t i = 0; options_.square_root && i < size; ++i) {
    if (result_.dtype() != DType::f64 && std::isfinite(values[i]) && bounds[i] > 0 &&
        values[i] <= 2 * bounds[i]) {
      values[i] = 0;  // The total might be negative: leave it undecided.
      bounds[i] = 1;
      continue;
    }
    values[i] = std::sqrt(values[i]);
    // |√a - √b| = |a - b| / (√a + √b)
    if (values[i] > 0) bounds[i] = bounds[i] / values[i] + unit_roundoff * values[i];
  }
}

}  // namespace goldshard
