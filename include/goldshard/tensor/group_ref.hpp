#pragma once

#include <memory>
#include <vector>

namespace goldshard {

namespace detail {
class Reducer;
}

/// A `Group`, as sums and parameters refer to it. Pass a `Group` wherever one is asked for.
class GroupRef {
 public:
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// The world rank of each member.
  [[nodiscard]] const std::vector<int>& members() const;

 private:
  friend class detail::Reducer;
  explicit GroupRef(std::shared_ptr<const detail::Reducer> reducer);

  std::shared_ptr<const detail::Reducer> reducer_;
};

}  // namespace goldshard
