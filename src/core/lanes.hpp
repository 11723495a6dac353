#pragma once

#include <cstdint>
#include <cstring>

// Nothing here is ever called without being inlined, so calling conventions do not matter.
#pragma GCC diagnostic ignored "-Wpsabi"

// Four doubles that are computed on together. A compiler will not reorder the additions of a plain
// loop, so a sum whose order is free says so by keeping separate totals in these.
namespace goldshard {

using Lanes [[gnu::vector_size(32)]] = double;

inline constexpr std::int64_t lane_count = 4;

[[nodiscard, gnu::always_inline]] inline Lanes load_lanes(const double* values) {
  Lanes lanes;
  std::memcpy(&lanes, values, sizeof(lanes));
  return lanes;
}

[[gnu::always_inline]] inline void store_lanes(const Lanes& lanes, double* values) {
  std::memcpy(values, &lanes, sizeof(lanes));
}

[[nodiscard, gnu::always_inline]] inline Lanes magnitudes_of(const Lanes& lanes) {
  using Bits [[gnu::vector_size(32)]] = std::int64_t;
  return reinterpret_cast<Lanes>(reinterpret_cast<Bits>(lanes) & INT64_MAX);
}

[[nodiscard, gnu::always_inline]] inline double total_of(const Lanes& lanes) {
  return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

/// A sum in no particular order, with the sum of its addends' magnitudes.
struct RoughSum {
  double total = 0;
  double magnitude = 0;
};

/// No addend passes through more than count / 8 + 10 additions.
[[nodiscard]] inline RoughSum rough_sum(const double* addends, std::int64_t count) {
  Lanes total_a{};
  Lanes total_b{};
  Lanes magnitude_a{};
  Lanes magnitude_b{};
  std::int64_t i = 0;
  for (; i + 2 * lane_count <= count; i += 2 * lane_count) {
    const Lanes a = load_lanes(addends + i);
    const Lanes b = load_lanes(addends + i + lane_count);
    total_a += a;
    total_b += b;
    magnitude_a += magnitudes_of(a);
    magnitude_b += magnitudes_of(b);
  }
  RoughSum sum{total_of(total_a + total_b), total_of(magnitude_a + magnitude_b)};
  for (; i < count; ++i) {
    sum.total += addends[i];
    sum.magnitude += __builtin_fabs(addends[i]);
  }
  return sum;
}

}  // namespace goldshard
