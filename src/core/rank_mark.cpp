#include "core/rank_mark.hpp"

#include <utility>

namespace goldshard {
namespace {

std::atomic<std::uint32_t> worlds = 0;
thread_local std::uint64_t this_rank = 0;  // The world's number, and the rank; or 0.

}  // namespace

std::uint32_t new_world_number() {
  return ++worlds;
}

ScopedRank::ScopedRank(std::uint32_t world, int rank)
    : previous_(std::exchange(this_rank, std::uint64_t{world} << 32 | rank)) {}

ScopedRank::~ScopedRank() {
  this_rank = previous_;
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
