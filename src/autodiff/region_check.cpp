// A small type system, applied to the tape for one group at a time. Inside a region each rank finds
// its own gradients, and outside all find the same. Only a crossing may lead from one to the other.

#include "autodiff/region_check.hpp"

#include <unordered_map>

#include "core/rank_mark.hpp"
#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/reducer.hpp"

namespace goldshard {
namespace {

// What is known of a value. Nothing is known of plain inputs and constants.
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
  // It is outside, and comes from this trained parameter, which says nothing of the group.
  const Node* undeclared = nullptr;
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
bool is_scalar_sum(const Node& node) {
  return node.kind == OpKind::addition && node.value.ndim() == 0;
}

class RegionCheck {
 public:
  explicit RegionCheck(const GroupRef& group) : group_(group) {}

  void visit(const Node& node) {
    const Crossing* crossing = node.crossing(group_);
    const Standing standing = crossing != nullptr ? cross(node, *crossing) : inherit(node);
    standings_[&node] = standing;
  }

 private:
  Standing cross(const Node& node, const Crossing& crossing) {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Standing input = standings_[node.inputs[i].get()];
      const bool wants_whole = crossing.from == Held::whole || i == 2;  // A row layer's bias.
      // Marking the same terms twice does no harm.
      const bool is_harmless = crossing.to == Held::copies && !input.is_derived;
      if (wants_whole && input.entry != nullptr && !is_harmless)
        refuse_twice(node, *node.inputs[i], *input.entry);
      if (!wants_whole && input.exit != nullptr) refuse_uncopied(node, *input.exit);
    }
    if (crossing.to == Held::whole) return {.exit = &node};
    return {.entry = &node,
            .is_derived = crossing.to == Held::parts,
            .has_parts = crossing.to == Held::parts};
  }

  Standing inherit(const Node& node) {
    for (const Crossing& other : node.crossings) {
      if (shared_members(other.group, group_).size() < 2) continue;
      // Over a group that overlaps this one, as in a reduction in two levels, all bets are off.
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
      if (input.undeclared != nullptr) result.undeclared = input.undeclared;
    }
    if (node.optimizers > 0) result.undeclared = &node;
    if (is_strict() && result.undeclared != nullptr && result.has_parts && !is_scalar_sum(node))
      refuse_undeclared(node, *result.undeclared);
    if (result.entry != nullptr) result.undeclared = nullptr;
    return result;
  }

  // `node` combines `outside`, which has left the region, with its other inputs.
  void check_meeting(const Node& node, const Node& outside, const Node& exit) {
    const bool is_linear = node.kind == OpKind::addition || !node.rounds();
    for (const auto& other : node.inputs) {
      const Standing input = standings_[other.get()];
      if (other.get() == &outside || input.entry == nullptr) continue;
      if (!is_linear) {
        refuse_uncopied(node, exit);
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

  [[noreturn]] void refuse_undeclared(const Node& node, const Node& parameter) const {
    refuse("strict: at ", node.name, ", ", parameter.name,
           " meets what differs between the ranks of group \"", Reducer::of(group_).name(),
           "\"; if all hold it, declare it summed_over the group or put a copy_to_region in "
           "between, and if it is a shard, split_over");
  }

  // The gradient of a frozen weight does no harm until it is asked for.
  void refuse_uncopied(const Node& node, const Node& exit) const {
    const std::string fault =
        text("backward: all ranks of group \"", Reducer::of(group_).name(),
             "\" share the result of ", exit.label(), ", but ", node.name,
             " gives each only its own part of the gradient; put a copy_to_region before it");
    const std::vector<Node*> frozen = frozen_behind(exit);
    if (frozen.empty()) refuse(fault);
    for (Node* parameter : frozen) parameter->fault = fault;
  }

  const GroupRef& group_;
  std::unordered_map<const Node*, Standing> standings_;
};

}  // namespace

void check_regions(const Tape& tape) {
  std::vector<GroupRef> groups;
  for (const Node* node : tape) {
    for (const Crossing& crossing : node->crossings) insert(groups, crossing.group);
  }
  for (const GroupRef& group : groups) {
    RegionCheck check(group);
    for (auto node = tape.rbegin(); node != tape.rend(); ++node) check.visit(**node);
  }
}

}  // namespace goldshard
