#include "optim/gradient_presence.hpp"

#include <algorithm>
#include <functional>
#include <set>

#include "autodiff/node.hpp"
#include "core/text.hpp"
#include "nn/masters.hpp"
#include "optim/share.hpp"
#include "tensor/group_set.hpp"
#include "tensor/set_up.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

// One rank's weight, and the names for which it knows of a gradient.
struct Answer {
  std::optional<std::int64_t> weight;
  std::set<std::int64_t> names;

  [[nodiscard]] bool has(const Parameter& parameter) const {
    return names.contains(fingerprint(parameter.name()));
  }
};

std::vector<Answer> ask(const GroupRef& group, const Parameters& parameters,
                        const std::vector<bool>& present, std::optional<std::int64_t> weight) {
  Numbers mine{weight.has_value(), weight.value_or(0)};
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (present[i]) mine.push_back(fingerprint(parameters[i].name()));
  }
  std::vector<Answer> answers;
  for (const Numbers& theirs : all_gather_list(mine, group, "gradients")) {
    answers.push_back({theirs[0] != 0 ? std::optional(theirs[1]) : std::nullopt,
                       {theirs.begin() + 2, theirs.end()}});
  }
  return answers;
}

bool any_has(const std::vector<Answer>& answers, const Parameter& parameter) {
  return std::any_of(answers.begin(), answers.end(),
                     [&](const Answer& answer) { return answer.has(parameter); });
}

// The groups whose ranks work on the same samples.
std::vector<GroupRef> model_groups(const Parameters& parameters, const ParallelGroups& groups) {
  std::vector<GroupRef> found;
  insert(found, groups.tensor);
  for (const Parameter& parameter : parameters) {
    for (const GroupRef& group : parameter.options().split_over) insert(found, group);
    for (const GroupRef& group : parameter.options().summed_over) insert(found, group);
  }
  insert(found, groups.pipeline);
  std::erase_if(found, [&](const GroupRef& group) {
    return contains({groups.data, groups.expert}, group);
  });
  return found;
}

[[noreturn]] void refuse_weights(std::string_view who, const std::string& reason,
                                 const GroupRef& group) {
  refuse(who, ": ", reason, " in group \"", Reducer::of(group).name(),
         "\"; if its ranks have different samples, give the optimizer ParallelGroups{.data = "
         "group}, and if they share them, .tensor = group and equal weights");
}

void require_equal_weights(std::string_view who, const GroupRef& group,
                           const std::vector<Answer>& answers) {
  const auto weight_of = [&](std::size_t rank) {
    return answers[rank].weight ? text("the weight ", *answers[rank].weight) : "no weight";
  };
  for (std::size_t rank = 1; rank < answers.size(); ++rank) {
    if (answers[rank].weight == answers[0].weight) continue;
    refuse_weights(
        who, text("rank 0 passed ", weight_of(0), " and rank ", rank, " ", weight_of(rank)), group);
  }
}

// Equal weights do not show whether the ranks of a group share their samples.
void require_known_samples(std::string_view who, const Parameters& parameters,
                           const ParallelGroups& groups) {
  std::vector<GroupRef> known{groups.data, groups.tensor, groups.pipeline};
  std::vector<GroupRef> used = model_groups(parameters, groups);
  for (const Parameter& parameter : parameters) {
    const Node& node = Masters::node(parameter);
    for (const GroupRef& group : node.tensor_groups) insert(known, group);
    // Without a data group, a copy of a weight may stand for one.
    if (!node.gradient || groups.data.size() > 1) continue;
    for (const GroupRef& group : SumParts::groups(*node.gradient)) insert(used, group);
  }
  for (const GroupRef& group : used) {
    if (std::none_of(known.begin(), known.end(), std::bind_front(lies_within, group)))
      refuse_weights(who, "cannot tell whether to add the local weights", group);
  }
}

std::int64_t total_weight(std::string_view who, const std::vector<Answer>& answers) {
  std::int64_t total = 0;
  for (std::size_t rank = 0; rank < answers.size(); ++rank) {
    const std::int64_t weight = answers[rank].weight.value_or(1);
    if (weight < 0) refuse(who, ": rank ", rank, " passed the negative weight ", weight);
    if (__builtin_add_overflow(total, weight, &total))
      refuse(who, ": the total of the ranks' weights overflows");
  }
  if (total == 0) refuse(who, ": the total weight is 0, so there is nothing to average");
  return total;
}

}  // namespace

bool lies_on(const Parameter& parameter, const GroupRef& group) {
  return contains(parameter.options().split_over, group) ||
         contains(parameter.options().summed_over, group);
}

bool counts_here(const Parameter& parameter, const ParallelGroups& groups,
                 std::optional<std::int64_t> local_weight) {
  return local_weight != 0 || contains(parameter.options().split_over, groups.data) ||
         is_expert(parameter, groups);
}

GradientPresence find_gradients(std::string_view who, const Parameters& parameters,
                                const ParallelGroups& groups,
                                std::optional<std::int64_t> local_weight, MissingGradient policy) {
  std::vector<bool> present;
  for (const Parameter& parameter : parameters) {
    Masters::node(parameter).claim();
    present.push_back(Masters::node(parameter).gradient &&
                      counts_here(parameter, groups, local_weight));
  }

  // The dense run has one weight where the ranks have shards or copies.
  for (const GroupRef& group : model_groups(parameters, groups)) {
    const auto answers = ask(group, parameters, present, local_weight);
    require_equal_weights(who, group, answers);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (lies_on(parameters[i], group)) present[i] = any_has(answers, parameters[i]);
    }
  }

  if (local_weight) require_known_samples(who, parameters, groups);

  const auto answers = ask(groups.data, parameters, present, local_weight);
  const std::int64_t total = total_weight(who, answers);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    present[i] = any_has(answers, parameter);
    if (present[i] && parameter.options().frozen) {
      refuse(
          who, ": \"", parameter.name(),
          "\" is frozen on this rank, but another rank trains it; freeze it on all that hold it");
    }
    const bool may_be_missing = policy == MissingGradient::zero ||
                                lies_on(parameter, groups.data) || is_expert(parameter, groups) ||
                                !parameter.options().summed_over.empty();
    for (std::size_t rank = 0; present[i] && !may_be_missing && rank < answers.size(); ++rank) {
      if (answers[rank].has(parameter) || answers[rank].weight == 0) continue;
      refuse(who, ": rank ", rank, " has no gradient for \"", parameter.name(),
             "\", but other ranks have; MissingGradient::zero would count it as zeros");
    }
  }
  return {present, total};
}

}  // namespace goldshard
