#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "comm/rank_list.hpp"

// What every backend says when a wait cannot end. Inline, since the plug-ins use it too.
namespace goldshard {

[[nodiscard]] inline std::string peer_finished(int rank, int peer, const std::string& call) {
  return rank_list({peer}) + " has finished, while " + rank_list({rank}) + " waits for it in " +
         call + "; every rank must make the same calls";
}

[[nodiscard]] inline std::string timed_out(int rank, const std::vector<int>& peers,
                                           const std::string& call,
                                           std::chrono::milliseconds timeout) {
  return rank_list({rank}) + " timed out after " + std::to_string(timeout.count()) +
         " ms of waiting for " + rank_list(peers) + " in " + call +
         "; raise the time-out if the work is merely slow";
}

/// One link of a cycle.
[[nodiscard]] inline std::string waits_for(int rank, int peer, const std::string& call) {
  return "\n  " + rank_list({rank}) + " waits for " + rank_list({peer}) + " in " + call;
}

[[nodiscard]] inline std::string deadlock(const std::string& links) {
  return "deadlock: ranks wait for each other in a cycle, so reorder these calls:" + links;
}

}  // namespace goldshard
