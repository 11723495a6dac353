#include "judge/statistics/names.hpp"

#include <set>

namespace goldshard {

void refuse_misnamed(const std::string& source, const std::vector<NamedShape>& unread,
                     const std::vector<NamedShape>& missing, const std::string& advice) {
  std::set<std::int64_t> wanted;
  for (const auto& [name, shape] : missing) wanted.insert(numel(shape));
  std::set<std::string> suspects;
  std::set<std::int64_t> found;
  for (const auto& [name, shape] : unread) {
    if (numel(shape) == 0 || !wanted.contains(numel(shape))) continue;
    suspects.insert(name);
    found.insert(numel(shape));
  }
  if (suspects.empty()) return;

  std::vector<std::string> expected;
  for (const auto& [name, shape] : missing) {
    if (found.contains(numel(shape)) && (expected.empty() || expected.back() != name))
      expected.push_back(name);
  }
  refuse(source, ": lacks ", listed(expected, {}, most_listed),
         ", but has such sizes under unknown names, ", "which would go unjudged: ",
         listed(std::vector(suspects.begin(), suspects.end()), excerpt), "; rename them", advice,
         ", or leave them out");
}

}  // namespace goldshard
