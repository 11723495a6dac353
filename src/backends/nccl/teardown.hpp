#pragma once

#include <functional>
#include <future>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "backends/patience.hpp"

namespace goldshard::nccl {

/// Runs the aborts of all communicators of a process side by side, since each may wait for another:
/// for the same communicator on a neighbouring GPU, or for a stuck kernel on its own.
class Teardown {
 public:
  /// Gives up on those that wait for a process that is lost.
  ~Teardown() {
    const auto deadline = Patience::Clock::now() + grace;
    for (const std::future<void>& done : jobs_) done.wait_until(deadline);
  }

  void start(std::function<void()> job) {
    std::promise<void> done;
    jobs_.push_back(done.get_future());
    try {
      std::thread([job = std::move(job), done = std::move(done)]() mutable {
        std::exchange(job, nullptr)();  // What it holds is released before it counts as done.
        done.set_value();
      }).detach();
    } catch (const std::system_error&) {
      // With no thread, the communicator's destructor aborts it.
    }
  }

 private:
  std::vector<std::future<void>> jobs_;
};

}  // namespace goldshard::nccl
