#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

// Threads can share by mistake what processes could not. This notices when two ranks write to one
// thing, in layers that otherwise know nothing of ranks.
namespace goldshard {

/// A number for a world that no other world of this process has.
[[nodiscard]] std::uint32_t new_world_number();

/// Says which rank this thread runs, until the end of the scope.
class ScopedRank {
 public:
  ScopedRank(std::uint32_t world, int rank);
  ~ScopedRank();
  ScopedRank(const ScopedRank&) = delete;
  ScopedRank& operator=(const ScopedRank&) = delete;

 private:
  std::uint64_t previous_;
};

/// Remembers the first rank of a world that wrote to something.
class RankMark {
 public:
  /// Marks it for this thread's rank, if any, or returns the other rank of its world that has.
  [[nodiscard]] std::optional<int> claim();

 private:
  std::atomic<std::uint64_t> owner_ = 0;
};

}  // namespace goldshard
