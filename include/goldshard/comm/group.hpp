#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/tensor/group_ref.hpp>

namespace goldshard {

namespace detail {
class Communicator;
}

/// How a group adds what its ranks hold.
enum class Reduction {
  /// One exact sum over all ranks' terms, rounded once: the dense run's bits.
  exact,
  /// As real systems do it: each rank rounds its share, and a ring adds the shares in their dtype.
  rounded,
};

/// What one rank has sent so far, in all the groups of its world.
struct Traffic {
  /// What ordinary ring algorithms would have sent for the same calls.
  std::int64_t sent_bytes = 0;
  /// What was really handed to the backend, the estimates of exact sums included.
  std::int64_t exchanged_bytes = 0;
};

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

  operator GroupRef() const;  // NOLINT(google-explicit-constructor)

 private:
  friend class detail::Communicator;
  explicit Group(std::shared_ptr<const detail::Communicator> communicator);

  std::shared_ptr<const detail::Communicator> communicator_;
};

}  // namespace goldshard
