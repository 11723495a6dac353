// Real roundings are not independent, so neither is this noise. That of storing is a hash of the
// value, since equal values round alike, and a further half is a hash of its leading digits, since
// close ones often do. A value that has been stored is marked in its last bits. Moves keep the
// mark, so storing it again changes nothing.

#include "judge/sampling/noise.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "judge/bounds/roundings.hpp"

namespace goldshard::sampling {
namespace {

using bounds::Rounding;
using Bits = std::uint64_t;

// Uniform in [-1, 1). Some draws weigh much in a σ, so other numbers would change close verdicts.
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

// Some of the values.
struct Part {
  const double* from;
  double* to;
  Range range;
  std::uint32_t first;

  template <class Change>
  void change_each(const Change& change) const {
    for_each_index(range, [change, in = from, out = to, offset = first](std::int64_t i) {
      out[i] = change(in[i], static_cast<std::uint32_t>(i) + offset);
    });
  }

  // For a change that leaves zeros and infinities as they are. Masks make long runs of those.
  template <class Change>
  void scale_each(const Change& change) const {
    constexpr std::int64_t run = 256;
    for (std::int64_t i = range.begin; i < range.end; i += run) {
      const Part some{from, to, {i, std::min(i + run, range.end)}, first};
      const bool stays =
          (from[i] == 0 || std::isinf(from[i])) &&
          std::memcmp(from + i, from + i + 1, (some.range.size() - 1) * sizeof(double)) == 0;
      if (!stays) some.change_each(change);
      if (stays && to != from) std::copy_n(from + i, some.range.size(), to + i);
    }
  }
};

Rounding step_in(DType dtype) {
  return dtype == DType::f64 ? Rounding{bounds::operation.unit * scale_of(dtype)}
                             : bounds::computing_in(dtype);
}

// Infinities have no spare digits, and so stay.
template <bool has_subnormals>
void store(Part part, DType dtype, std::uint32_t seed) {
  constexpr Bits mark = 0xb5c0;  // Plus the number of digits, which is below 32.
  const std::int64_t digits = precision(dtype);
  const bool is_marked = dtype != DType::f64;
  const Bits spare = is_marked ? (Bits{1} << (53 - digits)) - 1 : (Bits{1} << 29) - 1;
  const Rounding by = step_in(dtype);
  const double least_normal = by.floor / by.unit;
  const Bits last = is_marked ? 0xffff : 0;
  const Bits own_mark = (mark + digits) & last;
  part.scale_each([=](double x, std::uint32_t) {
    const Bits bits = magnitude_bits(x);
    const Bits grid = has_subnormals ? magnitude_bits(std::abs(x) + least_normal) : bits;
    const double share = draw(bits, seed) + draw(grid & ~spare, ~seed) / 2;
    const double size = by.unit * x + std::copysign(by.floor, x);
    const double noisy = x + share * size;
    const auto marked = (std::bit_cast<Bits>(noisy) & ~last) | own_mark;
    const bool is_rough = static_cast<std::int64_t>((bits & last) ^ mark) > digits;
    const double plain = is_rough ? std::bit_cast<double>(marked) : x;
    const double rounded = has_subnormals && std::abs(x) < least_normal && x != 0 ? plain : x;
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
void scatter(Part part, double own, double shared, std::uint32_t seed) {
  const double common = 1 + shared * draw(0, ~seed);
  part.scale_each([=](double x, std::uint32_t i) {
    const double share = draw(i, seed) + draw(magnitude_bits(x) >> 45, ~seed) / 2;
    const double noisy = x * (common + own * share);
    return std::abs(x) < HUGE_VAL ? noisy : x;
  });
}

// A 16-bit total of terms that share a sign stalls: each may lose half of its last place.
double stall(std::span<const double> values, const Error& error) {
  if (error.source != Source::terms || size_of(error.dtype) > 2 || error.terms == 0) return 0;
  const auto [sum, squares] = totals_of<2, 0>(std::ssize(values), [&](std::int64_t i) {
    return std::array{values[i], values[i] * values[i]};
  });
  const double alike = sum * sum / (squares * static_cast<double>(values.size()));
  const double most = std::min(error.terms * bounds::storing(error.dtype).unit / 4, 0.25);
  return std::isfinite(alike) ? alike * most : 0;
}

void add(Part part, const Error& error, double stalled, std::uint32_t sample) {
  const DType dtype = error.dtype;
  const auto source = static_cast<std::uint32_t>(error.source);
  const std::uint32_t seed = (sample + 1) * 0x9e3779b1U + source * 0x7feb352dU;
  const double scale = scale_of(dtype);
  const double unit = step_in(dtype).unit;
  const double adding = size_of(dtype) > 2 ? bounds::accumulation.unit * scale : unit;
  // As `total_of` in sums.cpp: a running total is a random walk about a straight line.
  const double line = adding * std::sqrt(error.terms / 3);
  switch (error.source) {
    case Source::storing:
      return size_of(dtype) > 2 || dtype == DType::bf16 ? store<false>(part, dtype, seed)
                                                        : store<true>(part, dtype, seed);
    case Source::constant:
      for (std::int64_t i = part.range.begin; i < part.range.end; ++i)
        part.to[i] = as_constant(part.from[i], dtype, seed);
      return;
    case Source::argument:
      return part.scale_each([=](double x, std::uint32_t) {
        const double noisy = x * (1 + unit * draw(magnitude_bits(x), seed));
        return std::abs(x) + 0x1p52 - 0x1p52 == std::abs(x) ? x : noisy;
      });
    case Source::near_one:
      return part.change_each(
          [=, floor = std::max(bounds::near_one.floor * scale, unit)](double x, std::uint32_t) {
            return x + floor * draw(magnitude_bits(x), seed);
          });
    case Source::terms:
      return scatter(part, std::sqrt(unit * unit + line * line / 2), stalled, seed);
    case Source::total:
      return scatter(part, line, 0, seed);
    case Source::product:
      return scatter(part, line, error.terms * bounds::product_truncation.unit * scale / 2, seed);
    case Source::algorithm:
      return scatter(part, bounds::other_algorithm.unit * scale, 0, seed);
    case Source::tf32:
      return scatter(part, bounds::cut_to_tf32.unit / 2, bounds::cut_to_tf32.unit / 2, seed);
  }
}

}  // namespace

void perturb(Values values, const std::vector<Error>& errors, std::uint32_t seed) {
  std::vector<double> stalls;
  stalls.reserve(errors.size());
  for (const Error& error : errors) stalls.push_back(stall(values.from, error));
  parallel_for(std::ssize(values.from), elementwise_grain, [&](Range range) {
    for (std::size_t k = 0; k < errors.size(); ++k) {
      const double* from = k == 0 ? values.from.data() : values.to;
      add({from, values.to, range, values.first}, errors[k], stalls[k], seed);
    }
  });
}

}  // namespace goldshard::sampling
