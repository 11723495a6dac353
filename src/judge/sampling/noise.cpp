// Real roundings are not independent, so neither is this noise. That of storing is a hash of the
// value, since equal values round alike, and a further half is a hash of its leading digits, since
// close ones often do. A value that has been stored is marked in its last bits. Moves keep the
// mark, so storing it again changes nothing.

#include "judge/sampling/noise.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "judge/bounds/roundings.hpp"

namespace goldshard::sampling {
namespace {

using bounds::Rounding;
using Bits = std::uint64_t;

// Uniform in [-1, 1).
double draw(Bits key, std::uint32_t seed) {
  auto h = (static_cast<std::uint32_t>(key) * 0x9e3779b1U) ^ static_cast<std::uint32_t>(key >> 32);
  h = (h ^ seed) * 0x85ebca6bU;
  h = ((h ^ (h >> 15)) + seed) * 0xc2b2ae35U;
  h = (h ^ (h >> 13)) * 0x27d4eb2fU;
  return static_cast<std::int32_t>(h ^ (h >> 16)) * 0x1p-31;
}

Bits magnitude_bits(double x) {
  return std::bit_cast<Bits>(std::abs(x));
}

// `change(x, i)` of each value that is finite.
template <class Change>
void change_each(Values values, const Change& change) {
  parallel_for(std::ssize(values.from), elementwise_grain, [&](Range range) {
    for_each_index(range, [change, all = values.from.data(), to = values.to](std::int64_t i) {
      const double changed = change(all[i], static_cast<Bits>(i));
      to[i] = std::abs(all[i]) < HUGE_VAL ? changed : all[i];
    });
  });
}

Rounding step_in(DType dtype) {
  return dtype == DType::f64 ? Rounding{bounds::operation.unit * scale_of(dtype)}
                             : bounds::computing_in(dtype);
}

void store(Values values, DType dtype, std::uint32_t seed) {
  constexpr Bits mark = 0xb5c0;  // Plus the number of digits, which is below 32.
  const auto digits = static_cast<Bits>(precision(dtype));
  const bool is_marked = dtype != DType::f64;
  const Bits spare = is_marked ? (Bits{1} << (53 - digits)) - 1 : (Bits{1} << 29) - 1;
  const Rounding by = step_in(dtype);
  const double least_normal = size_of(dtype) > 2 || dtype == DType::bf16 ? 0 : by.floor / by.unit;
  const Bits last = is_marked ? 0xffff : 0;
  change_each(values, [=](double x, Bits) {
    const Bits bits = magnitude_bits(x);
    const Bits leading = magnitude_bits(std::abs(x) + least_normal) & ~spare;
    const double share = draw(bits, seed) + draw(leading, ~seed) / 2;
    const double noisy = x + share * (by.unit * x + std::copysign(by.floor, x));
    const auto marked = (std::bit_cast<Bits>(noisy) & ~last) | ((mark + digits) & last);
    const double plain = ((bits & last) - mark) <= digits ? x : std::bit_cast<double>(marked);
    const double rounded = std::abs(x) < least_normal && x != 0 ? plain : x;
    return (bits & spare) == 0 ? rounded : plain;
  });
}

// What it loses is known, but not whether a kernel loses it.
double as_constant(double x, DType dtype, std::uint32_t seed) {
  const double held =
      visit_float(dtype, [=]<class T>(T) -> double { return widen(round_to<T>(x)); });
  if (!std::isfinite(held)) return x;
  return x + std::copysign((held - x) / std::sqrt(3.0), draw(magnitude_bits(x), seed));
}

// Each value is off by `own` of itself at most, and all by `shared` together.
void scatter(Values values, double own, double shared, std::uint32_t seed) {
  const double common = 1 + shared * draw(0, ~seed);
  change_each(values, [=](double x, Bits i) {
    return x * (common + own * (draw(i, seed) + draw(magnitude_bits(x) >> 45, ~seed) / 2));
  });
}

// A 16-bit total of terms that share a sign stalls: each may lose half of its last place.
double stall(std::span<const double> values, double terms, DType dtype) {
  if (size_of(dtype) > 2) return 0;
  const auto [sum, squares] = totals_of<2, 0>(std::ssize(values), [&](std::int64_t i) {
    return std::array{values[i], values[i] * values[i]};
  });
  const double alike = sum * sum / (squares * static_cast<double>(values.size()));
  return std::isfinite(alike) ? alike * std::min(terms * bounds::storing(dtype).unit / 4, 0.25) : 0;
}

}  // namespace

void perturb(Values values, Source source, DType dtype, double terms, std::uint32_t seed) {
  seed = (seed + 1) * 0x9e3779b1U + static_cast<std::uint32_t>(source) * 0x7feb352dU;
  const double scale = scale_of(dtype);
  const double unit = step_in(dtype).unit;
  const double adding = size_of(dtype) > 2 ? bounds::accumulation.unit * scale : unit;
  // As `total_of` in sums.cpp: a running total is a random walk about a straight line.
  const double walk = std::hypot(unit, adding * std::sqrt(terms / 6));
  const double line = adding * std::sqrt(terms / 3);
  switch (source) {
    case Source::storing:
      return store(values, dtype, seed);
    case Source::constant:
      std::transform(values.from.begin(), values.from.end(), values.to,
                     [=](double x) { return as_constant(x, dtype, seed); });
      return;
    case Source::argument:
      return change_each(values, [=](double x, Bits) {
        const double noisy = x * (1 + unit * draw(magnitude_bits(x), seed));
        return std::abs(x) + 0x1p52 - 0x1p52 == std::abs(x) ? x : noisy;
      });
    case Source::near_one:
      return change_each(
          values, [=, floor = std::max(bounds::near_one.floor * scale, unit)](double x, Bits) {
            return x + floor * draw(magnitude_bits(x), seed);
          });
    case Source::terms:
      return scatter(values, walk, stall(values.from, terms, dtype), seed);
    case Source::total:
      return scatter(values, line, 0, seed);
    case Source::product:
      return scatter(values, line, terms * bounds::product_truncation.unit * scale / 2, seed);
    case Source::algorithm:
      return scatter(values, bounds::other_algorithm.unit * scale, 0, seed);
    case Source::tf32:
      return scatter(values, bounds::cut_to_tf32.unit / 2, bounds::cut_to_tf32.unit / 2, seed);
  }
}

}  // namespace goldshard::sampling
