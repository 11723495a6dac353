#pragma once

namespace goldshard {

/// How many threads an op that is called from this thread may use. The count changes no bit.
/// It starts as the number of usable cores, and `run_ranks` shares it out among the ranks.
[[nodiscard]] int op_threads();

/// Sets `op_threads()` for this thread, until the end of the scope.
class ScopedOpThreads {
 public:
  explicit ScopedOpThreads(int count);
  ~ScopedOpThreads();
  ScopedOpThreads(const ScopedOpThreads&) = delete;
  ScopedOpThreads& operator=(const ScopedOpThreads&) = delete;

 private:
  int previous_;
};

}  // namespace goldshard
