#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include <goldshard/comm/group.hpp>
#include <goldshard/core/dtype.hpp>
#include <goldshard/core/shape.hpp>

namespace goldshard {

/// One finished collective, send or receive, as one rank saw it.
struct CommEvent {
  /// "all_reduce", "reduce_scatter", "send" and so on. `gather_tensor` is an "all_gather".
  std::string name = {};
  std::string group = {};
  int group_size = 0;
  /// The other rank of a send or a receive, within the group.
  std::optional<int> peer = {};
  /// Of the tensor that this rank passed, or that a `receive` got.
  Shape shape = {};
  DType dtype = DType::f32;
  std::string tag = {};
  /// This call's part of `Traffic::sent_bytes`.
  std::int64_t sent_bytes = 0;
  std::chrono::steady_clock::time_point start = {};
  std::chrono::steady_clock::time_point end = {};
  /// Which of its group's collectives this is, as errors and the tags of gradients count them.
  std::int64_t number = 0;
};

/// While it lives, hears of each call that this rank finishes in any group of `group`'s world.
/// Groups of one make no calls, and what ranks exchange to agree on a set-up is left out.
class CommObserver {
 public:
  /// `listener` runs on the rank's thread, and must neither communicate nor start or end observers.
  [[nodiscard]] CommObserver(Group group, std::function<void(const CommEvent&)> listener);
  ~CommObserver();
  CommObserver(const CommObserver&) = delete;
  CommObserver& operator=(const CommObserver&) = delete;

 private:
  Group group_;
  std::function<void(const CommEvent&)> listener_;
};

}  // namespace goldshard
