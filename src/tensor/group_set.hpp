#pragma once

#include <algorithm>
#include <vector>

#include <goldshard/tensor/sum.hpp>

// Lists of groups, in which two handles on the same ranks count as one group.
namespace goldshard {

[[nodiscard]] inline bool contains(const std::vector<GroupRef>& groups, const GroupRef& group) {
  return std::any_of(groups.begin(), groups.end(),
                     [&](const GroupRef& known) { return known.members() == group.members(); });
}

/// The world ranks that are in both.
[[nodiscard]] inline Shape shared_members(const GroupRef& a, const GroupRef& b) {
  Shape shared;
  for (const int member : a.members()) {
    if (std::count(b.members().begin(), b.members().end(), member) > 0) shared.push_back(member);
  }
  return shared;
}

[[nodiscard]] inline bool overlap(const GroupRef& a, const GroupRef& b) {
  return shared_members(a, b).size() > 1;
}

[[nodiscard]] inline bool lies_within(const GroupRef& part, const GroupRef& whole) {
  return part.size() == 1 || part.members() == whole.members() ||
         std::ssize(shared_members(part, whole)) == part.size();
}

/// A group of one changes no sum, so it is left out.
inline void insert(std::vector<GroupRef>& groups, const GroupRef& group) {
  if (group.size() > 1 && !contains(groups, group)) groups.push_back(group);
}

}  // namespace goldshard
