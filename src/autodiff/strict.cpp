#include "autodiff/strict.hpp"

#include <algorithm>
#include <atomic>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/node.hpp"
#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/set_up.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

std::atomic<std::int64_t> next_number = 0;

// Each sample may look up the same rows for itself. They are one activation only if it is
// broadcast.
bool is_lookup_by_sample(const Node& node) {
  return node.kind == OpKind::lookup &&
         std::none_of(node.sources.begin(), node.sources.end(),
                      [](const auto& entry) { return entry.second.reshapes; });
}

bool all_ranks_add(const Node& node, const GroupRef& group) {
  return node.inputs.empty() && node.crossing(group) != nullptr;
}

Tensor everywhere(const Node& node, double count = 1) {
  return broadcast_to(full({}, count), node.value.shape());
}

// Where `view` takes the `reach` of a source. Other ranks' terms may land anywhere.
Tensor moved_reach(const Node& view, std::size_t index, const Tensor& reach) {
  if (view.crossings.empty() && view.kind != OpKind::unknown)
    return view.from_terms(Sum::rounded(reach))[index].round(DType::f32);
  return everywhere(*view.inputs[index], any(greater(reach, 1)) ? 2 : 1);
}

[[noreturn]] void refuse_repeated(const Node& node, const Source& source,
                                  const std::string& where) {
  refuse("strict: the gradient of ", node.label(), " has terms from ", source.op,
         ", which has the same inputs in ", where,
         ", so its own gradient was rounded in pieces (condition 1); compute it before the "
         "copy_to_region, or after the split into samples");
}

void require_no_early_rounding(const Node& node, const Sum& terms, DType dtype) {
  for (const auto& [number, source] : node.sources) {
    if (!source.rounded_early) continue;
    Tensor all = zeros(node.value.shape());
    for (const auto& other : node.sources) all = all + other.second.reach;
    std::string more;
    if (source.rounded_early != dtype) more = text("is wanted in ", dtype);
    for (const GroupRef& group : SumParts::groups(terms)) {
      if (contains(source.groups, group) || all_ranks_add(node, group))
        more = "has more terms on other ranks";
    }
    if (any(logical_and(greater(source.reach, 0), greater(all, 1)))) more = "has other terms too";
    if (more.empty()) continue;
    refuse("strict: the gradient of ", node.label(), " was rounded to ", *source.rounded_early,
           " at ", source.op, ", but ", more,
           " (condition 2); give the tensor no other use, or use a slice of copy_to_region");
  }
}

void require_no_repeats_here(const Node& node) {
  std::unordered_map<std::int64_t, std::int64_t> pass_of_work;
  for (const auto& [number, source] : node.sources) {
    if (source.work != 0 &&
        pass_of_work.emplace(source.work, source.pass).first->second != source.pass)
      refuse_repeated(node, source, "two calls of backward");
  }
}

void require_no_repeats_over(const Node& node, const GroupRef& group) {
  const std::string& name = Reducer::of(group).name();
  if (!Reducer::of(group).is_exact()) {
    refuse("strict: the gradient of ", node.label(), " is added over group \"", name,
           "\", which has Reduction::rounded");
  }
  std::map<std::int64_t, const Source*> adding;
  for (const auto& [number, source] : node.sources) {
    if (source.work != 0 && (all_ranks_add(node, group) || contains(source.groups, group)))
      adding[source.work] = &source;
  }
  Numbers mine;
  for (const auto& [work, source] : adding) mine.push_back(work);
  const auto all = all_gather_list(mine, group, "sources of the gradient of " + node.name);
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const std::int64_t work : all[rank]) {
      if (rank == group.rank() || !adding.contains(work)) continue;
      refuse_repeated(node, *adding[work],
                      text("ranks ", std::min(rank, group.rank()), " and ",
                           std::max(rank, group.rank()), " of group \"", name, '"'));
    }
  }
}

}  // namespace

SourceTracker::SourceTracker(const Tape& tape) : pass_(next_number++) {
  for (auto place = tape.rbegin(); place != tape.rend(); ++place) {
    const Node& node = **place;
    std::string recipe = text(node.name, ' ', fingerprint(node.value));
    for (const auto& input : node.inputs)
      recipe += text(' ', input->needs_gradient ? work_[input.get()] : fingerprint(input->value));
    // Parts are different tensors even where their values are equal.
    for (const Crossing& crossing : node.crossings) {
      if (crossing.to == Held::parts || crossing.equal_terms == EqualTerms::add)
        recipe += text(" on ", crossing.group.rank());
      if (crossing.to == Held::whole) recipe = text(node.name, ' ', fingerprint(node.value));
    }
    work_[&node] = fingerprint(recipe) | 1;
  }
}

void SourceTracker::note_seed(Node& output, std::optional<DType> rounded_early) const {
  output.sources[next_number++] = {.op = "the end of a pipeline stage",
                                   .rounded_early = rounded_early,
                                   .reach = everywhere(output)};
}

void SourceTracker::note(const Node& node, std::size_t index, const Sum& terms) const {
  Node& input = *node.inputs[index];
  if (node.rounds() || node.recomputes) {
    Source& source =
        input.sources[next_number++] = {.op = node.name,
                                        .pass = pass_,
                                        .groups = SumParts::groups(terms),
                                        .reach = everywhere(input),
                                        .reshapes = node.value.shape() != input.value.shape()};
    const bool is_empty = node.value.numel() == 0 || input.value.numel() == 0;
    if (node.kind == OpKind::transfer) {
      source.rounded_early = node.gradient_dtype();
    } else if (!is_empty && !is_lookup_by_sample(node)) {
      source.work = work_.at(&node);
      // A row layer gives all ranks one result, but each has done other work for it.
      for (const Crossing& crossing : node.crossings) source.work ^= 2 * crossing.group.rank();
    }
    return;
  }
  for (const auto& [number, source] : node.sources) {
    const auto [place, is_new] = input.sources.try_emplace(number, source);
    Source& passed = place->second;
    const Tensor reach = moved_reach(node, index, source.reach);
    passed.reach = is_new ? reach : passed.reach + reach;
    passed.reshapes |= node.value.shape() != input.value.shape();
    for (const GroupRef& group : source.groups) insert(passed.groups, group);
    for (const Crossing& copy : node.crossings) insert(passed.groups, copy.group);
    if (node.kind != OpKind::unknown) continue;
    for (const GroupRef& group : SumParts::groups(terms)) insert(passed.groups, group);
  }
}

void require_one_rounding(const Node& node, const Sum& terms, DType dtype) {
  require_no_early_rounding(node, terms, dtype);
  require_no_repeats_here(node);
  for (const GroupRef& group : SumParts::groups(terms)) require_no_repeats_over(node, group);
}

}  // namespace goldshard
