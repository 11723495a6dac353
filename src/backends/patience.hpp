#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace goldshard {

/// How long ranks wait for each other to wind up, whatever the time-out.
inline constexpr std::chrono::seconds grace{20};

/// Paces a polling loop. It spins at first, and then sleeps for a small part of the time waited so
/// far, so that a waiting rank leaves its core to the working ones.
class Patience {
 public:
  using Clock = std::chrono::steady_clock;

  /// Returns how long the wait has lasted.
  Clock::duration pause() const {
    using namespace std::chrono_literals;
    const Clock::duration waited = Clock::now() - start_;
    if (waited > 1ms) std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, 1ms));
    return waited;
  }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace goldshard
