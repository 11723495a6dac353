#include "tensor/rounder.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include <goldshard/core/threads.hpp>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "tensor/convert.hpp"
#include "tensor/scratch.hpp"

namespace goldshard {
namespace {

// Widens a bound to cover its own rounding errors and those of `value ± radius`. An infinity or a
// NaN does not depend on the order of addition, so it needs no radius.
double radius(double value, double bound) {
  const double magnitude = std::abs(value);
  const double widened = bound * 1.001 + magnitude * (4 * unit_roundoff);
  return ((bound > 0) & (magnitude < HUGE_VAL)) ? widened : 0;
}

// Rounding is monotonic: if both ends of an interval round alike, so does everything between.
// Returns whether they do. The sum of a -0 and a radius of 0 is +0, as the contract wants.
template <class T>
bool decide_one(double value, double bound, T& out) {
  const double r = radius(value, bound);
  out = round_to<T>(value + r);
  // e4m3 overflows to the same NaN on both sides.
  if (std::is_same_v<T, E4M3> && r > largest_finite(DType::f8e4m3)) return false;
  return bits_of(out) == bits_of(round_to<T>((value + 0.0) - r));
}

template <class T>
void decide_stretch(Range stretch, const double* values, const double* bounds, T* out,
                    std::vector<std::int64_t>& undecided) {
  constexpr std::int64_t block = 64;
  for (std::int64_t first = 0; first < stretch.size(); first += block) {
    const std::int64_t last = std::min(first + block, stretch.size());
    int failures = 0;  // Only counting them lets this loop vectorize.
    for (std::int64_t i = first; i < last; ++i)
      failures += decide_one(values[i], bounds[i], out[i]) ? 0 : 1;
    for (std::int64_t i = first; failures > 0; ++i) {
      if (decide_one(values[i], bounds[i], out[i])) continue;
      undecided.push_back(stretch.begin + i);
      --failures;
    }
  }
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
  const auto tiles = cut_into_tiles(area_, cost, result_.dtype() == DType::f64 ? 1 : op_threads());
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
  if (result_.dtype() == DType::f64) std::fill_n(memory + tile.size(), tile.size(), 0.0);
  std::vector<std::int64_t> undecided;
  visit_float(result_.dtype(), [&]<class T>(T) {
    for_each_stretch(tile, columns_, [&](Range stretch, std::int64_t offset) {
      decide_stretch(stretch, memory + offset, memory + tile.size() + offset,
                     reinterpret_cast<T*>(place_of(stretch.begin)), undecided);
    });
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
