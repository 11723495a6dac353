#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <goldshard/tensor/sum.hpp>

namespace goldshard {

/// What one rank has sent so far, in all the groups of its world.
struct Traffic {
  /// What ordinary ring algorithms would have sent for the same calls.
  std::int64_t sent_bytes = 0;
  /// What was really handed to the backend, the estimates of exact sums included.
  std::int64_t exchanged_bytes = 0;
};

/// One rank's handle on a set of ranks that communicate. Copies refer to the same group.
class Group {
 public:
  /// A group of one, in which every collective is local: the dense run.
  Group();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool is_main() const { return rank() == 0; }
  [[nodiscard]] const std::string& name() const;

  /// Ranks that pass the same `color` form a group, ordered by `key` and then by rank. Collective.
  [[nodiscard]] Group split(int color, int key = 0, std::string name = {}) const;

  [[nodiscard]] Reduction reduction() const;
  /// The same group, adding in another way. Groups split from it inherit that.
  [[nodiscard]] Group with_reduction(Reduction reduction) const;

  [[nodiscard]] Traffic traffic() const;

  /// Lets a `Sum` be partial over this group.
  operator ReducerPtr() const;  // NOLINT(google-explicit-constructor)

 private:
  std::shared_ptr<class Communicator> communicator_;
};

}  // namespace goldshard
