#pragma once

#include <cstdint>
#include <functional>

#include <goldshard/core/shape.hpp>

namespace goldshard {

/// The number of cheap elementwise operations that is worth handing to another thread.
inline constexpr std::int64_t elementwise_grain = 1 << 14;

/// Calls `work` on consecutive ranges of at most `grain` indices that cover [0, count), on up to
/// `op_threads()` threads and in `IeeeMode`. A call from inside `work` stays on its thread.
void parallel_for(std::int64_t count, std::int64_t grain, const std::function<void(Range)>& work);

/// While it lives, this thread calls `check` before each range of work, and stops if that throws.
class Interruptible {
 public:
  explicit Interruptible(void (*check)());
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  void (*previous_)();
};

}  // namespace goldshard
