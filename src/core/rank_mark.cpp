#include "core/rank_mark.hpp"

#include <utility>

namespace goldshard {
namespace {

std::atomic<std::uint32_t> worlds = 0;
thread_local std::uint64_t this_rank = 0;  // The world's number, and the rank; or 0.
thread_local bool strict_rank = false;

}  // namespace

std::uint32_t new_world_number() {
  return ++worlds;
}

ScopedRank::ScopedRank(std::uint32_t world, int rank, bool strict)
    : previous_(std::exchange(this_rank, std::uint64_t{world} << 32 | rank)),
      was_strict_(std::exchange(strict_rank, strict)) {}

ScopedRank::~ScopedRank() {
  this_rank = previous_;
  strict_rank = was_strict_;
}

bool is_strict() {
  return strict_rank;
}

std::int64_t& exchanges_so_far() {
  thread_local std::int64_t count = 0;
  return count;
}

std::optional<int> RankMark::claim() {
  if (this_rank == 0) return std::nullopt;
  for (std::uint64_t owner = owner_; owner != this_rank;) {
    if (owner >> 32 == this_rank >> 32) return static_cast<int>(owner);
    if (owner_.compare_exchange_strong(owner, this_rank)) break;
  }
  return std::nullopt;
}

}  // namespace goldshard
