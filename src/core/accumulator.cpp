#include "core/accumulator.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/lanes.hpp"
#include "core/vectorized.hpp"

namespace goldshard {
namespace {

__extension__ using Wide = unsigned __int128;

constexpr int limb_bits = 32;
constexpr int lowest_exponent = -320;
constexpr std::int64_t limb_mask = 0xffffffff;

constexpr std::size_t stride = 2 * lane_count;

// Takes from each value its part above 2^-53·pivot, returns the total of those parts, and leaves
// the total magnitude of the rest in `magnitude`. The pivot is a power of two above twice the total
// magnitude, so that nothing rounds but the addition that cuts (Rump, Ogita and Oishi 2008).
double extract_high_parts(std::span<double> values, double& magnitude) {
  const double pivot =
      8 * std::bit_cast<double>(std::bit_cast<std::uint64_t>(magnitude) >> 52 << 52);
  Lanes highs{};
  Lanes magnitudes{};
  for (std::size_t i = 0; i < values.size(); i += stride) {
    const Lanes a = load_lanes(&values[i]);
    const Lanes b = load_lanes(&values[i + lane_count]);
    const Lanes high_a = (a + pivot) - pivot;
    const Lanes high_b = (b + pivot) - pivot;
    store_lanes(a - high_a, &values[i]);
    store_lanes(b - high_b, &values[i + lane_count]);
    highs += high_a + high_b;
    magnitudes += magnitudes_of(a - high_a) + magnitudes_of(b - high_b);
  }
  magnitude = total_of(magnitudes);
  return total_of(highs);
}

}  // namespace

void Accumulator::add(double x) {
  if (x == 0) return;
  const auto bits = std::bit_cast<std::uint64_t>(x);
  const std::uint64_t significand = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
  const int position = static_cast<int>((bits >> 52) & 0x7ff) - 1075 - lowest_exponent;
  // Only zeros are shifted out below the lowest limb.
  Wide digits =
      position < 0 ? Wide{significand >> -position} : Wide{significand} << position % limb_bits;
  for (int i = std::max(position, 0) / limb_bits; digits != 0; ++i, digits >>= limb_bits) {
    const auto digit = static_cast<std::int64_t>(digits & limb_mask);
    limbs_[i] += x < 0 ? -digit : digit;
  }
}

void Accumulator::add_all(std::span<double> values) {
  while (values.size() % stride != 0) {
    add(values.back());
    values = values.first(values.size() - 1);
  }
  vectorized([&] {
    double left = rough_sum(values.data(), std::ssize(values)).magnitude;
    while (left != 0) add(extract_high_parts(values, left));
  });
}

void Accumulator::add(const Accumulator& other) {
  for (int i = 0; i < limb_count; ++i) limbs_[i] += other.limbs_[i];
}

// Leaves 32 bits in each limb, and the sign in the top one.
void Accumulator::carry() {
  for (int i = 0; i + 1 < limb_count; ++i) {
    limbs_[i + 1] += limbs_[i] >> limb_bits;
    limbs_[i] &= limb_mask;
  }
}

double Accumulator::to_odd_double(std::int64_t divisor) const {
  Accumulator magnitude = *this;
  magnitude.carry();
  const bool negative = magnitude.limbs_.back() < 0;
  if (negative) {
    for (std::int64_t& limb : magnitude.limbs_) limb = -limb;
    magnitude.carry();
  }
  int next = limb_count - 1;
  while (next >= 0 && magnitude.limbs_[next] == 0) --next;
  if (next < 0) return 0;

  // Long division from the top, on into zeros below the lowest limb, until there are enough bits.
  Wide quotient = 0;
  Wide remainder = 0;
  for (; quotient >> 53 == 0; --next) {
    remainder = remainder << limb_bits | static_cast<Wide>(next < 0 ? 0 : magnitude.limbs_[next]);
    const Wide digit = divisor == 1 ? remainder : remainder / divisor;
    quotient = quotient << limb_bits | digit;
    remainder -= digit * divisor;
  }
  const int excess = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(quotient >> 53)));
  bool lost = remainder != 0 || quotient >> excess << excess != quotient;
  for (int i = next; i >= 0; --i) lost = lost || magnitude.limbs_[i] != 0;
  const std::uint64_t kept = static_cast<std::uint64_t>(quotient >> excess) | (lost ? 1 : 0);
  const double result =
      std::ldexp(static_cast<double>(kept), lowest_exponent + (next + 1) * limb_bits + excess);
  return negative ? -result : result;
}

double odd_sqrt(double x) {
  const double nearest = std::sqrt(x);
  const double excess = std::fma(nearest, nearest, -x);
  if (excess == 0 || std::isnan(excess)) return nearest;
  return std::bit_cast<double>((std::bit_cast<std::uint64_t>(nearest) - (excess > 0 ? 1 : 0)) | 1);
}

}  // namespace goldshard
