#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "core/parallel_for.hpp"

namespace goldshard {

/// The part of some work that has to wait for all the work before it.
using Later = std::function<void()>;

/// `parallel_for`, whose results are then called one at a time, in the order of their ranges. So
/// what they add up does not depend on the threads.
inline void in_order(std::int64_t count, std::int64_t grain,
                     const std::function<Later(Range)>& work) {
  std::mutex mutex;
  std::map<std::int64_t, Later> waiting;
  std::int64_t next = 0;
  parallel_for(count, grain, [&](Range range) {
    Later rest = work(range);
    const std::lock_guard lock(mutex);
    waiting.emplace(range.begin, std::move(rest));
    for (; waiting.contains(next); next += grain) waiting.extract(next).mapped()();
  });
}

}  // namespace goldshard
