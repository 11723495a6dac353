#include "core/parallel_for.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <goldshard/core/threads.hpp>

#include "core/ieee_mode.hpp"
#include "core/indexing.hpp"
#include "core/meter.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

int usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

thread_local int thread_count = 0;  // 0 until it is first asked for.

// Helper threads. Each calling thread has its own, so that ranks share nothing.
class Pool {
 public:
  ~Pool() {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    posted_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  // Runs `job` here, and on up to `helpers` other threads that turn up before it returns here.
  void run(int helpers, const std::function<void()>& job) {
    while (std::ssize(helpers_) < helpers) helpers_.emplace_back([this] { serve(); });
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
      seats_ = helpers;
    }
    posted_.notify_all();
    job();
    {
      const std::lock_guard lock(mutex_);
      seats_ = 0;
    }
    while (working_ > 0) std::this_thread::yield();
  }

 private:
  void serve() {
    while (true) {
      // Ops come in bursts, and waking from sleep would take longer than most of them.
      for (int i = 0; i < 400 && seats_ == 0; ++i) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return seats_ > 0 || closing_; });
      if (closing_) return;
      --seats_;
      ++working_;
      lock.unlock();
      (*job_)();
      --working_;
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  const std::function<void()>* job_ = nullptr;
  std::atomic<int> seats_ = 0;
  std::atomic<int> working_ = 0;
  bool closing_ = false;
  std::vector<std::thread> helpers_;
};

thread_local std::unique_ptr<Pool> pool;

// The child of a fork has none of the helpers, and one of them may have held the mutex.
[[maybe_unused]] const int abandons_pool_at_fork = pthread_atfork(
    nullptr, nullptr, [] { [[maybe_unused]] const Pool* abandoned = pool.release(); });

thread_local void (*checkpoint)() = nullptr;

}  // namespace

int op_threads() {
  if (thread_count == 0) thread_count = usable_cores();
  return thread_count;
}

ScopedOpThreads::ScopedOpThreads(int count) : previous_(thread_count) {
  if (count < 1) refuse("the number of threads must be at least 1, not ", count);
  thread_count = count;
}

ScopedOpThreads::~ScopedOpThreads() {
  thread_count = previous_;
}

Interruptible::Interruptible(void (*check)()) : previous_(std::exchange(checkpoint, check)) {}

Interruptible::~Interruptible() {
  checkpoint = previous_;
}

void parallel_for(std::int64_t count, std::int64_t grain, const std::function<void(Range)>& work) {
  const auto piece = [&](std::int64_t first) {
    if (checkpoint != nullptr) checkpoint();
    work({first, std::min(first + grain, count)});
  };
  const std::int64_t threads = std::min<std::int64_t>(op_threads(), ceil_div(count, grain));
  if (threads <= 1) {
    const IeeeMode mode;
    for (std::int64_t i = 0; i < count; i += grain) piece(i);
    return;
  }

  std::atomic<std::int64_t> next = 0;
  std::exception_ptr failure;
  std::once_flag failed;
  if (!pool) pool = std::make_unique<Pool>();
  pool->run(static_cast<int>(threads) - 1, [&, owner = Metered::current()] {
    const Metered metered(owner);
    const IeeeMode mode;
    const ScopedOpThreads no_nesting(1);
    try {
      for (auto i = next.fetch_add(grain); i < count; i = next.fetch_add(grain)) piece(i);
    } catch (...) {
      next = count;
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace goldshard
