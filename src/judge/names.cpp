#include "judge/names.hpp"

#include <algorithm>
#include <set>

namespace goldshard {
namespace {

// What a transpose or a squeeze leaves unchanged.
Shape axes_of(Shape shape) {
  std::erase(shape, 1);
  std::sort(shape.begin(), shape.end());
  return shape;
}

}  // namespace

void refuse_misnamed(const std::string& source, const std::vector<NamedShape>& unread,
                     const std::vector<NamedShape>& missing, const std::string& advice) {
  std::set<Shape> wanted;
  for (const auto& [name, shape] : missing) wanted.insert(axes_of(shape));
  std::set<std::string> suspects;
  std::set<Shape> found;
  for (const auto& [name, shape] : unread) {
    if (numel(shape) == 0 || !wanted.contains(axes_of(shape))) continue;
    suspects.insert(name);
    found.insert(axes_of(shape));
  }
  if (suspects.empty()) return;

  std::vector<std::string> expected;
  for (const auto& [name, shape] : missing) {
    if (found.contains(axes_of(shape)) && (expected.empty() || expected.back() != name))
      expected.push_back(name);
  }
  refuse(source, ": lacks ", listed(expected, {}, most_listed),
         ", but has such shapes under unknown names, ", "which would go unjudged: ",
         listed(std::vector(suspects.begin(), suspects.end()), excerpt), "; rename them", advice,
         ", or leave them out");
}

}  // namespace goldshard
