#include "optim/replicas.hpp"

#include <algorithm>
#include <functional>

#include "core/text.hpp"
#include "nn/masters.hpp"
#include "optim/share.hpp"
#include "tensor/group_set.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

bool is_split_in(const Parameter& parameter, const GroupRef& group) {
  const std::vector<GroupRef>& groups = parameter.options().split_over;
  return std::any_of(groups.begin(), groups.end(), std::bind_front(overlap, group));
}

}  // namespace

void require_equal_replicas(std::string_view who, const Parameters& parameters,
                            const std::map<std::string, Shard>& gradients, const GroupRef& group) {
  // For each replica, fingerprints of its name, its weight and its gradient.
  constexpr std::size_t fields = 3;
  Numbers mine;
  std::vector<std::string> names;
  for (const Parameter& parameter : parameters) {
    if (is_split_in(parameter, group)) continue;
    const auto found = gradients.find(parameter.name());
    names.push_back(parameter.name());
    mine.insert(mine.end(), {fingerprint(parameter.name()), fingerprint(parameter.held().value),
                             found != gradients.end() ? fingerprint(found->second.value) : 0});
  }

  // The norm takes the first rank's replicas for all.
  const Numbers all_first = all_gather_list(mine, group, "replicas")[0];
  std::map<std::int64_t, Numbers> first;
  for (auto at = all_first.begin(); at != all_first.end(); at += fields)
    first[*at] = {at, at + fields};
  for (std::size_t i = 0; i < names.size(); ++i) {
    const Numbers here(mine.begin() + i * fields, mine.begin() + (i + 1) * fields);
    const Numbers& there = first[here[0]];
    if (there.empty() ? here[2] == 0 : there == here) continue;
    refuse(who, ": ranks 0 and ", group.rank(), " of group \"", Reducer::of(group).name(),
           "\" should both hold \"", names[i], "\", but ",
           there.empty() ? "rank 0 lacks it"
           : there[1] != here[1]
               ? "have different values; start it from the same ones"
               : "have different gradients; if each uses it on other data, declare it summed_over "
                 "the group or pass it through copy_to_region",
           "; if it is a shard, declare it split_over");
  }
}

std::string describe_replicas(const Parameters& parameters, const ParallelGroups& groups,
                              const Group& group) {
  if (group.size() == 1) return {};
  std::string hashes;
  for (const Parameter& parameter : parameters) {
    if (Masters::keeps_rows(parameter) || is_split_in(parameter, group) ||
        !contains({replicas_of(parameter, groups)}, group))
      continue;
    hashes += text(' ', fingerprint(parameter.master()));
  }
  return text("\nweights with the checksum ", fingerprint(hashes),
              " (assign the same values on all)");
}

}  // namespace goldshard
