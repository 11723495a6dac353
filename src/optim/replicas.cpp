#include "optim/replicas.hpp"

#include <array>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/rank_mark.hpp"
#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {

void require_equal_replicas(std::string_view who, const Parameters& parameters,
                            const std::map<std::string, Shard>& gradients,
                            const std::set<std::string>& used, const GroupRef& group) {
  // For each replica, fingerprints of its name, its weight, the part that is updated here, and the
  // gradient of that, if it was used.
  constexpr std::size_t fields = 4;
  Numbers mine;
  std::map<std::int64_t, std::string> names;
  for (const Parameter& parameter : parameters) {
    if (contains(parameter.options().split_over, group)) continue;
    const auto found = gradients.find(parameter.name());
    const bool has_any = found != gradients.end() && (used.contains(parameter.name()) ||
                                                      any(not_equal(found->second.value, 0)));
    names[fingerprint(parameter.name())] = parameter.name();
    mine.insert(mine.end(),
                {fingerprint(parameter.name()), fingerprint(parameter.held().value),
                 found != gradients.end() ? fingerprint(to_string(found->second.slice)) : 0,
                 has_any ? fingerprint(found->second.value) : 0});
  }

  std::map<std::int64_t, std::array<std::int64_t, 3>> first;
  for (const Numbers& theirs : all_gather_list(mine, group, "replicas")) {
    for (std::size_t i = 0; i < theirs.size(); i += fields) {
      const std::array now{theirs[i + 1], theirs[i + 2], theirs[i + 3]};
      const auto& [weight, part, gradient] = first.emplace(theirs[i], now).first->second;
      // Weights that differ may be shards that were not declared, and an unused replica does no
      // harm.
      const bool drifts =
          weight == now[0] && part == now[1] && gradient != now[2] && gradient != 0 && now[2] != 0;
      if (!names.contains(theirs[i]) || !(is_strict() ? first[theirs[i]] != now : drifts)) continue;
      refuse(who, ": the ranks of group \"", Reducer::of(group).name(), "\" all hold \"",
             names[theirs[i]], "\", but have different ", weight == now[0] ? "gradients" : "values",
             " for it; if each uses it on other data, declare it summed_over the group or pass it "
             "through copy_to_region, and if it is a shard, split_over");
    }
  }
}

}  // namespace goldshard
