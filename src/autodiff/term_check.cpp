#include "autodiff/term_check.hpp"

#include <algorithm>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "tensor/set_up.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

// Zeros add nothing however often they count, and NaNs look alike whatever they come from.
std::vector<CopyUse> uses_by(const Node& node, const PossibleRepeats& possible_repeats,
                             const Tensor& dy) {
  if (!possible_repeats.contains(&node) || !any(not_equal(dy, 0)) || !all(is_finite(dy)) ||
      !all(is_finite(node.value)))
    return {};
  std::string work =
      text(node.name, ' ', node.indexing.picks, ' ', fingerprint(node.value), ' ', fingerprint(dy));
  for (const auto& input : node.inputs) work += text(' ', fingerprint(input->value));
  std::vector<CopyUse> uses;
  for (const GroupRef& group : possible_repeats.at(&node))
    uses.push_back({group, node.name, fingerprint(work)});
  return uses;
}

}  // namespace

void pass_on_uses(Node& node, const PossibleRepeats& possible_repeats,
                  const std::optional<Tensor>& dy) {
  std::vector<CopyUse> uses = std::exchange(node.uses, {});
  if (dy) {
    uses = uses_by(node, possible_repeats, *dy);
  } else if (node.rounds() || node.kind == OpKind::unknown) {
    return;
  } else if (node.indexing.picks != 0) {
    for (CopyUse& use : uses) use.work = fingerprint(text(use.work, ' ', node.indexing.picks));
  }
  for (const auto& input : node.inputs) {
    for (const CopyUse& use : uses) {
      const auto is_known = [&](const CopyUse& known) {
        return known.work == use.work && contains({known.group}, use.group);
      };
      if (input->needs_gradient && std::none_of(input->uses.begin(), input->uses.end(), is_known))
        input->uses.push_back(use);
    }
  }
}

void require_common_terms(const Node& node, const Sum& terms, const GroupRef& group,
                          std::int64_t value) {
  const std::optional<Tensor> common = SumParts::common_part(terms, group);
  Numbers mine{value, common && any(not_equal(*common, 0)) ? fingerprint(*common) : 0};
  std::vector<CopyUse> uses = node.uses;
  std::erase_if(uses, [&](const CopyUse& use) { return !contains({use.group}, group); });
  for (const CopyUse& use : uses) mine.push_back(use.work);

  const auto all = all_gather_list(mine, group, "terms of the gradient of " + node.name);
  const auto ranks = [&](int a, int b) {
    return text("ranks ", std::min(a, b), " and ", std::max(a, b), " of group \"",
                Reducer::of(group).name(), '"');
  };
  for (int rank = 0; rank < group.size(); ++rank) {
    const Numbers& theirs = all[rank];
    if (theirs[0] != all[0][0]) {
      refuse(ranks(0, rank), " add their gradients of ", node.label(),
             ", but hold different values; start it from the same ones");
    }
    if (theirs[1] != all[0][1] && theirs[1] != 0) {
      refuse("the gradient of ", node.label(), " has terms that differ between ", ranks(0, rank),
             " and that nothing adds up; each use that splits the work needs a copy_to_region");
    }
    for (const CopyUse& use : uses) {
      if (rank == group.rank() || std::count(theirs.begin() + 2, theirs.end(), use.work) == 0)
        continue;
      refuse("the gradient of ", node.label(),
             " would count a term once for each rank: ", ranks(rank, group.rank()), " apply ",
             use.op,
             " to the same values; leave out the summed_over or the copy_to_region, or give it "
             "EqualTerms::add if the ranks' data only happen to be equal");
    }
  }
}

void check_exit(const Node& node, const Sum& terms, const std::optional<Tensor>& dy,
                const Sum& kept) {
  if (node.crossings.empty()) return;
  const Crossing& exit = node.crossings.front();
  const std::vector<GroupRef>& groups = SumParts::groups(terms);
  const auto adds_up = [&](const GroupRef& group) { return overlap(group, exit.group); };
  if (exit.to != Held::whole || !exit.reaches_all ||
      std::any_of(groups.begin(), groups.end(), adds_up))
    return;

  const auto total_of = [&](const Sum& sum) {
    return cast(SumParts::common_part(sum, exit.group).value_or(zeros(sum.shape())),
                node.value.dtype());
  };
  const auto nonzeros = [](const Tensor& x) { return sum(not_equal(x, 0)).item(); };
  const Tensor whole = dy ? *dy : total_of(terms);
  // Of a gathered tensor, each rank may use the very part whose gradient it keeps.
  const Numbers mine{fingerprint(whole), !dy && nonzeros(total_of(kept)) >= nonzeros(whole)};
  bool are_equal = true;
  bool all_are_kept = true;
  for (const Numbers& theirs : all_gather_list(mine, exit.group, "gradient of " + node.name)) {
    are_equal &= theirs[0] == mine[0];
    all_are_kept &= theirs[1] != 0;
  }
  if (!are_equal && !all_are_kept) refuse_uncopied(node, exit.group, "what follows");
}

void require_shard_if_local(const Node& input) {
  using enum LocalTerms::Sign;
  for (const LocalTerms& local : input.local_terms) {
    // A plain variable has no way to say that it is a shard, and shards often start equal.
    if (local.sign < (input.is_of_parameter ? meets : multiplies) ||
        is_declared(input, local.group))
      continue;
    const auto all =
        all_gather_list(Numbers{fingerprint(input.value)}, local.group, "values of " + input.name);
    if (input.value.numel() > 0 && std::count(all.begin(), all.end(), all[0]) == std::ssize(all))
      refuse_undeclared(input, local);
  }
}

}  // namespace goldshard
