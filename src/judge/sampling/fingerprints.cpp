// A hash table on the leading 26 bits of the significand. A value that lies near the edge of a
// slot is looked for on both sides of it. Most searches end at a bit that says the slot is empty.

#include "judge/sampling/fingerprints.hpp"

#include <bit>
#include <cmath>

namespace goldshard::sampling {

Fingerprints::Fingerprints(std::span<const double> values)
    : buckets_(std::bit_ceil(values.size() + 1024), -1), taken_(slots_each * buckets_.size()) {
  entries_.reserve(values.size());
  for (const double value : values) {
    entries_.push_back({value, -1, 0});
    if (!std::isnormal(value)) continue;
    taken_[slot(value)] = true;
    std::int32_t& first = buckets_[slot(value) / slots_each];
    entries_.back().next = first;
    first = static_cast<std::int32_t>(entries_.size() - 1);
  }
}

std::size_t Fingerprints::slot(double value) const {
  const std::uint64_t mixed = (std::bit_cast<std::uint64_t>(value) >> 26) * 0x9e3779b97f4a7c15U;
  return (mixed >> 32) & (taken_.size() - 1);
}

template <class Key>
Fingerprints::Matches Fingerprints::search(std::span<const double> x, const Key& key) {
  Matches matches;
  double previous = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double value = key(i);
    if (value == previous || !std::isnormal(value)) continue;
    previous = value;
    const auto look = [&](std::size_t in) {
      for (std::int32_t at = taken_[in] ? buckets_[in / slots_each] : -1; at >= 0; at = entries_[at].next) {
        Entry& entry = entries_[at];
        if (std::abs(entry.value - value) > tolerance * std::abs(value)) continue;
        if (entry.match < matches.entries.size() && matches.entries[entry.match] == at) {
          matches.seen[entry.match] = NAN;
          continue;
        }
        entry.match = static_cast<std::uint32_t>(matches.entries.size());
        matches.entries.push_back(at);
        matches.seen.push_back(x[i]);
      }
    };
    const std::size_t below = slot(value * (1 - tolerance));
    const std::size_t above = slot(value * (1 + tolerance));
    look(taken_[below] ? below : above);
    if (taken_[below] && above / slots_each != below / slots_each) look(above);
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
