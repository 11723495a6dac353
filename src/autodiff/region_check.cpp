// A small type system, applied to the tape for one group at a time. Inside a region each rank finds
// its own gradients, and outside all find the same. Only a crossing may lead from one to the other.

#include "autodiff/region_check.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/reducer.hpp"

namespace goldshard {
namespace {

// What is known of a value. Nothing is known of plain inputs.
struct Standing {
  // It is inside the region, which it entered here.
  const Node* entry = nullptr;
  // Its terms no longer go straight back to a copy, so it cannot be copied again.
  bool is_derived = false;
  // It comes from a shard or a scattered tensor, and not from copies alone.
  bool has_parts = false;
  // It left the region here, and has not been copied since. A loss that adds a local penalty has
  // both an entry and an exit.
  const Node* exit = nullptr;
};

// The inputs of the graph behind `node`, if they are all parameters that no optimizer trains.
std::vector<Node*> frozen_behind(const Node& node) {
  std::vector<Node*> found;
  for (Node* known : tape_behind(node)) {
    if (!known->observers.empty() || known->optimizers > 0) return {};
    if (!known->inputs.empty()) continue;
    if (!known->is_of_parameter) return {};
    found.push_back(known);
  }
  return found;
}

// A loss may add a term of which each rank has a share.
bool joins_losses(const Node& node) {
  if (node.rounds()) return node.kind == OpKind::addition && node.value.ndim() == 0;
  return node.value.ndim() == 1 && node.value.numel() == std::ssize(node.inputs);
}

bool is_row_bias(const Node& node, std::size_t input) {
  return input == 2 && (node.name == "linear" || node.name == "grouped linear");
}

class RegionCheck {
 public:
  explicit RegionCheck(const GroupRef& group) : group_(group) {}

  // The latest of the `nodes` comes first.
  void run(const Tape& nodes, PossibleRepeats& possible_repeats) {
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) visit(**node);
    for (Node* node : nodes) {
      trace_local_terms(*node);
      check_indexing(*node);
      if (node->needs_gradient && node->inputs.empty()) check_input(*node);
      if (may_repeat_work(*node)) possible_repeats[node].push_back(group_);
    }
  }

 private:
  void visit(const Node& node) {
    const Crossing* crossing = node.crossing(group_);
    splits_samples_ |= node.data && contains({*node.data}, group_);
    splits_positions_ |= crossing != nullptr && node.name == "ContextSplit::gather";
    if (!node.needs_gradient && (crossing == nullptr || crossing->to != Held::parts)) return;
    const Standing standing = crossing != nullptr ? cross(node, *crossing) : inherit(node);
    standings_[&node] = standing;
  }

  Standing cross(const Node& node, const Crossing& crossing) {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Standing input = standings_[node.inputs[i].get()];
      const bool wants_whole = crossing.from == Held::whole || is_row_bias(node, i);
      // Marking the same terms twice does no harm.
      const bool is_harmless = crossing.to == Held::copies && !input.is_derived;
      if (wants_whole && input.entry != nullptr && !is_harmless)
        refuse_twice(node, *node.inputs[i], *input.entry);
      if (!wants_whole && input.exit != nullptr) refuse_uncopied(*input.exit, group_, node.name);
    }
    if (crossing.to == Held::whole) return {.exit = &node};
    return {.entry = &node,
            .is_derived = crossing.to == Held::parts,
            .has_parts = crossing.to == Held::parts};
  }

  Standing inherit(const Node& node) {
    for (const Crossing& other : node.crossings) {
      if (!overlap(other.group, group_)) continue;
      if (other.from == Held::parts || node.inputs.empty()) return {};
      const Standing input = standings_[node.inputs[0].get()];
      if (other.to == Held::copies && input.is_derived && !input.has_parts)
        refuse_twice(node, *node.inputs[0], *input.entry);
    }
    const bool picks =
        node.kind == OpKind::slice || node.kind == OpKind::take || node.kind == OpKind::lookup;
    Standing result;
    for (const auto& pointer : node.inputs) {
      const Standing input = standings_[pointer.get()];
      if (node.may_have_exchanged(*pointer)) continue;
      // Of a gathered tensor, each rank may pick the very part whose gradient it keeps.
      if (input.exit != nullptr && node.kind != OpKind::unknown &&
          !(picks && input.exit->from_terms)) {
        check_meeting(node, *pointer, *input.exit);
        result.exit = input.exit;
      }
      if (result.entry == nullptr) result.entry = input.entry;
      result.is_derived |= input.is_derived || (input.entry != nullptr && node.rounds());
      result.has_parts |= input.has_parts;
    }
    return result;
  }

  // `node` combines `outside`, which has left the region, with its other inputs.
  void check_meeting(const Node& node, const Node& outside, const Node& exit) {
    const bool is_linear = node.kind == OpKind::addition || !node.rounds();
    for (const auto& other : node.inputs) {
      const Standing input = standings_[other.get()];
      if (other.get() == &outside || input.entry == nullptr) continue;
      if (!is_linear) {
        refuse_uncopied(exit, group_, node.name);
      } else if (node.kind == OpKind::addition && !input.has_parts && other->value.ndim() > 0) {
        refuse_twice(node, *other, *input.entry);
      }
    }
  }

  [[noreturn]] void refuse_twice(const Node& node, const Node& input, const Node& entry) const {
    refuse("backward: a gradient would count once for each rank of group \"",
           Reducer::of(group_).name(), "\": ", node.name,
           " needs a value from outside the region, but ", input.label(),
           &input == &entry ? " is inside it" : text(" comes from ", entry.name),
           "; compute it before the copy, and copy once: column layers do so themselves, and "
           "summed_over and data parallelism copy a parameter");
  }

  // Follows a rank's own terms from the gradient of `node` to those of its inputs.
  void trace_local_terms(const Node& node) {
    using enum LocalTerms::Sign;
    const Crossing* crossing = node.crossing(group_);
    // An op of the user's may add the terms up itself.
    if (node.kind == OpKind::unknown) return;
    if (crossing != nullptr ? crossing->from == Held::whole : crosses_nearby(node)) return;
    const bool is_product = node.name == "linear" || node.name == "matmul";
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Node* input = node.inputs[i].get();
      if (crossing != nullptr) {
        const bool is_sum =
            crossing->to == Held::whole && node.from_rounded && node.inputs.size() == 1;
        if (!is_row_bias(node, i)) note_local(input, {group_, is_sum ? adds : feeds, node.name});
        continue;
      }
      if (const auto found = locals_.find(&node); found != locals_.end())
        note_local(input, found->second);
      if (standings_[&node].has_parts && !standings_[input].has_parts && !joins_losses(node))
        note_local(input, {group_, is_product && i == 0 ? multiplies : meets, node.name});
    }
  }

  void note_local(const Node* node, const LocalTerms& local) {
    LocalTerms& known = locals_.try_emplace(node, local).first->second;
    if (local.sign > known.sign) known = local;
  }

  // Whether it is a shard, only an optimizer or the other ranks can tell.
  void check_input(Node& input) const {
    const auto found = locals_.find(&input);
    if (found == locals_.end() || is_declared(input, group_)) return;
    if (input.optimizers > 0) refuse_undeclared(input, found->second);
    std::erase_if(input.local_terms, [&](const LocalTerms& known) {
      return contains({known.group}, group_) && known.sign <= found->second.sign;
    });
    input.local_terms.push_back(found->second);
  }

  [[nodiscard]] bool may_repeat_work(const Node& node) {
    if (!node.rounds() || node.crossing(group_) != nullptr || crosses_nearby(node) ||
        standings_[&node].has_parts)
      return false;
    const auto local = locals_.find(&node);
    return std::any_of(node.inputs.begin(), node.inputs.end(), [&](const auto& pointer) {
      // On the way to a sum, a copied activation meets shards. A weight may meet the same samples.
      if (local != locals_.end() &&
          (local->second.sign != LocalTerms::Sign::adds || !pointer->is_of_parameter))
        return false;
      const Standing input = standings_[pointer.get()];
      return input.entry != nullptr && !input.is_derived &&
             !input.entry->is_data_parallel(group_) &&
             input.entry->crossing(group_)->equal_terms == EqualTerms::error;
    });
  }

  void check_indexing(const Node& node) {
    const Standing standing = standings_[&node];
    const std::string& name = Reducer::of(group_).name();
    if (splits_positions_ && node.indexing.needs_all_positions && standing.exit == nullptr) {
      refuse("backward: ", node.label(), " quantizes each sequence, but the ranks of group \"",
             name, "\" share out its positions; give LowPrecision the context");
    }
    if (!node.indexing.mask_fits || *node.indexing.mask_fits == group_.members()) return;
    const auto local = locals_.find(&node);
    const bool feeds_parts = node.needs_gradient && local != locals_.end() &&
                             local->second.sign <= LocalTerms::Sign::feeds;
    const bool has_samples = splits_samples_ && standing.exit == nullptr &&
                             (node.inputs.empty() || !node.inputs[0]->is_of_parameter);
    if (!standing.has_parts && !feeds_parts && !has_samples) return;
    refuse("backward: ", node.label(),
           " draws a dropout mask as if for the whole tensor, but the ranks of group \"", name,
           "\" hold parts of it; say which in DropoutOptions::slice");
  }

  // Over a group that overlaps this one, as in a reduction in two levels, all bets are off.
  [[nodiscard]] bool crosses_nearby(const Node& node) const {
    return std::any_of(node.crossings.begin(), node.crossings.end(),
                       [&](const Crossing& other) { return overlap(other.group, group_); });
  }

  const GroupRef& group_;
  std::unordered_map<const Node*, Standing> standings_;
  std::unordered_map<const Node*, LocalTerms> locals_;
  bool splits_samples_ = false;
  bool splits_positions_ = false;
};

}  // namespace

PossibleRepeats check_regions(const Tape& tape) {
  Tape nodes = tape;  // With the constants that it uses, which come before all.
  for (const Node* node : tape) {
    for (const auto& input : node->inputs) {
      if (!input->needs_gradient) nodes.push_back(input.get());
    }
  }
  std::vector<GroupRef> groups;
  for (const Node* node : nodes) {
    for (const Crossing& crossing : node->crossings) insert(groups, crossing.group);
  }
  PossibleRepeats possible_repeats;
  for (const GroupRef& group : groups) RegionCheck(group).run(nodes, possible_repeats);
  return possible_repeats;
}

// Its groups cross like the axes of a mesh, so their sizes multiply.
bool is_declared(const Node& input, const GroupRef& group) {
  std::size_t ranks = input.data ? shared_members(group, *input.data).size() : 1;
  for (const Crossing& crossing : input.crossings) {
    if (!input.is_data_parallel(crossing.group))
      ranks *= shared_members(group, crossing.group).size();
  }
  return ranks >= group.members().size();
}

void refuse_undeclared(const Node& input, const LocalTerms& local) {
  refuse("at ", local.op, ", ", input.name, " meets what differs between the ranks of group \"",
         Reducer::of(local.group).name(),
         "\", and nothing adds their terms of its gradient; if all hold it, put a copy_to_region "
         "in between, declare it summed_over the group, or give the group to DataParallel or ZeRO, "
         "and if it is a shard, make it with shard_of or parameter_from_shard");
}

void refuse_uncopied(const Node& exit, const GroupRef& group, std::string_view user) {
  const std::string fault =
      text("backward: all ranks of group \"", Reducer::of(group).name(), "\" share the result of ",
           exit.label(), ", but ", user,
           " gives each only its own part of the gradient; put a copy_to_region before it");
  const std::vector<Node*> frozen = frozen_behind(exit);
  if (frozen.empty()) refuse(fault);
  for (Node* parameter : frozen) parameter->fault = fault;
}

}  // namespace goldshard
