#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

// The bytes that one rank sends in the textbook algorithms, for `Traffic::sent_bytes`.
namespace goldshard {

/// Two trips round the ring, each of n - 1 chunks of bytes / n.
[[nodiscard]] inline std::int64_t all_reduce_cost(std::int64_t bytes, int ranks) {
  return 2 * bytes * (ranks - 1) / ranks;
}

/// Of `bytes`, cut in the proportions of `sizes`, all but the piece of `rank`.
[[nodiscard]] inline std::int64_t all_but_own_piece(std::int64_t bytes,
                                                    const std::vector<std::int64_t>& sizes,
                                                    int rank) {
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  return total == 0 ? 0 : bytes / total * (total - sizes[rank]);
}

}  // namespace goldshard
