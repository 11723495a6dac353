#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

// The little that the layers below comm know of the rank that this thread runs.
namespace goldshard {

/// A number for a world that no other world of this process has.
[[nodiscard]] std::uint32_t new_world_number();

/// Says which rank this thread runs, until the end of the scope.
class ScopedRank {
 public:
  ScopedRank(std::uint32_t world, int rank, bool strict);
  ~ScopedRank();
  ScopedRank(const ScopedRank&) = delete;
  ScopedRank& operator=(const ScopedRank&) = delete;

 private:
  std::uint64_t previous_;
  bool was_strict_;
};

/// `RunOptions::strict`.
[[nodiscard]] bool is_strict();

/// How often this thread has exchanged messages with other ranks.
[[nodiscard]] std::int64_t& exchanges_so_far();

/// Remembers the first rank of a world that wrote to something, since threads can share by mistake
/// what processes could not.
class RankMark {
 public:
  /// Marks it for this thread's rank, if any, or returns the other rank of its world that has.
  [[nodiscard]] std::optional<int> claim();

 private:
  std::atomic<std::uint64_t> owner_ = 0;
};

}  // namespace goldshard
