#pragma once

#include <functional>
#include <mutex>

namespace goldshard {

/// Removes unfinished output at the end of the scope, or before SIGINT, SIGTERM or SIGHUP ends the
/// process. A signal that is ignored or already handled is left so.
class Cleanup {
 public:
  /// On a signal, `action` runs on another thread, after those of later `Cleanup`s.
  explicit Cleanup(std::function<void()> action);
  ~Cleanup();
  Cleanup(const Cleanup&) = delete;
  Cleanup& operator=(const Cleanup&) = delete;

 private:
  std::function<void()> action_;
};

/// While the result lives, a signal waits. Hold it to make a file and its `Cleanup` as one step.
[[nodiscard]] std::unique_lock<std::recursive_mutex> defer_signals();

/// From now on Ctrl-C, SIGTERM and SIGUSR1 only ask the program to stop. Ctrl-C again, a second or
/// more later, ends it at once.
void catch_stop_signals();

[[nodiscard]] bool stop_was_requested();

}  // namespace goldshard
