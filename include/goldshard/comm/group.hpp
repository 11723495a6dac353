#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/tensor/sum.hpp>

namespace goldshard {

/// What one rank has sent so far, in all the groups of its world.
struct Traffic {
  /// What ordinary ring algorithms would have sent for the same calls.
  std::int64_t sent_bytes = 0;
  /// What was really handed to the backend, the estimates of exact sums included.
  std::int64_t exchanged_bytes = 0;
};

/// One finished collective, send or receive, as one rank saw it.
struct CommEvent {
  /// "all_reduce", "reduce_scatter", "send" and so on.
  std::string name;
  std::string group;
  int group_size = 0;
  /// Of the tensor that this rank passed, or that a `receive` got.
  Shape shape;
  DType dtype = DType::f32;
  std::string tag;
  /// This call's part of `Traffic::sent_bytes`.
  std::int64_t sent_bytes = 0;
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
};

class Communicator;

/// One rank's handle on a set of ranks that communicate. Copies refer to the same group.
/// A rank uses its groups from one thread at a time.
class Group {
 public:
  /// A group of one, in which every collective is local: the dense run.
  Group();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool is_main() const { return rank() == 0; }
  [[nodiscard]] const std::string& name() const;
  /// The world rank of each member.
  [[nodiscard]] const std::vector<int>& members() const;

  /// Ranks that pass the same `color` form a group, ordered by `key` and then by rank. Collective.
  [[nodiscard]] Group split(int color, int key = 0, std::string name = {}) const;

  [[nodiscard]] Reduction reduction() const;
  /// The same group, adding in another way. Groups split from it inherit that.
  [[nodiscard]] Group with_reduction(Reduction reduction) const;

  [[nodiscard]] Traffic traffic() const;

  /// From now on this rank calls `observer` after each call in any group of its world that has
  /// more than one rank, set-up traffic apart. It replaces the last one, and may be empty.
  void observe(std::function<void(const CommEvent&)> observer) const;

  /// Lets a `Sum` be partial over this group.
  operator ReducerPtr() const;  // NOLINT(google-explicit-constructor)

 private:
  friend class Communicator;
  explicit Group(std::shared_ptr<const Communicator> communicator);

  std::shared_ptr<const Communicator> communicator_;
};

}  // namespace goldshard
