// A hash table on the leading 26 bits of the significand. A value that lies near the edge of a
// slot is looked for on both sides of it. Most searches end at a bit that says the slot is empty.

#include "judge/sampling/fingerprints.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace goldshard::sampling {

Fingerprints::Fingerprints(std::span<const double> values)
    : buckets_(std::bit_ceil(values.size() + 1024), -1), taken_(slots_each * buckets_.size()) {
  entries_.reserve(values.size());
  for (const double value : values) {
    entries_.push_back({value, -1, 0});
    if (!std::isnormal(value)) continue;
    taken_[slot(value * (1 - 2 * tolerance))] = taken_[slot(value * (1 + 2 * tolerance))] = true;
    std::int32_t& first = buckets_[slot(value) / slots_each];
    entries_.back().next = first;
    first = static_cast<std::int32_t>(entries_.size() - 1);
  }
}

std::size_t Fingerprints::slot(double value) const {
  const std::uint64_t mixed = (std::bit_cast<std::uint64_t>(value) >> 26) * 0x9e3779b97f4a7c15U;
  return (mixed >> 32) & (taken_.size() - 1);
}

void Fingerprints::look(std::size_t bucket, double value, double seen, Matches& matches) {
  for (std::int32_t at = buckets_[bucket]; at >= 0; at = entries_[at].next) {
    Entry& entry = entries_[at];
    if (std::abs(entry.value - value) > tolerance * std::abs(value)) continue;
    if (entry.match < matches.entries.size() && matches.entries[entry.match] == at) {
      matches.seen[entry.match] = NAN;
      continue;
    }
    entry.match = static_cast<std::uint32_t>(matches.entries.size());
    matches.entries.push_back(at);
    matches.seen.push_back(seen);
  }
}

// A block's slots are found first, with no branch, so that its reads of the table overlap.
template <class Key>
Fingerprints::Matches Fingerprints::search(std::span<const double> x, const Key& key) {
  constexpr std::size_t block = 256;
  Matches matches;
  std::array<std::size_t, block> hits{};
  for (std::size_t first = 0; first < x.size(); first += block) {
    std::size_t count = 0;
    for (std::size_t i = first; i < std::min(first + block, x.size()); ++i) {
      hits[count] = i;
      count += taken_[slot(key(i))] ? 1 : 0;
    }
    for (const std::size_t i : std::span(hits).first(count)) {
      const double value = key(i);
      if (!std::isnormal(value) || (i > 0 && value == key(i - 1))) continue;
      const std::size_t below = slot(value * (1 - tolerance)) / slots_each;
      const std::size_t above = slot(value * (1 + tolerance)) / slots_each;
      look(below, value, x[i], matches);
      if (above != below) look(above, value, x[i], matches);
    }
  }
  return matches;
}

Fingerprints::Matches Fingerprints::find(std::span<const double> x) {
  return search(x, [x](std::size_t i) { return x[i]; });
}

Fingerprints::Matches Fingerprints::find_ratios(std::span<const double> x) {
  return search(x.first(x.empty() ? 0 : x.size() - 1),
                [x](std::size_t i) { return x[i + 1] / x[i]; });
}

}  // namespace goldshard::sampling
