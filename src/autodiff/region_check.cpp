// A small type system, applied to the tape for one group at a time. Inside a region each rank finds
// its own gradients, and outside all find the same. Only a crossing may lead from one to the other.

#include "autodiff/region_check.hpp"

#include <unordered_map>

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
  // All ranks have computed the same, from copies alone.
  bool is_uniform = false;
  // It left the region here, and has not been copied since. A loss that adds a local penalty has
  // both an entry and an exit.
  const Node* exit = nullptr;
};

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
            .is_uniform = crossing.to == Held::copies};
  }

  Standing inherit(const Node& node) {
    // Over a group that overlaps this one, as in a reduction in two levels, all bets are off.
    for (const Crossing& other : node.crossings) {
      if (other.from == Held::parts && shared_members(other.group, group_).size() > 1) return {};
    }
    // A slice or a lookup may pick other elements on each rank.
    const bool picks =
        node.kind == OpKind::slice || node.kind == OpKind::take || node.kind == OpKind::lookup;
    const bool is_opaque = picks || node.kind == OpKind::unknown;

    Standing result{.is_uniform = !is_opaque};
    for (const auto& pointer : node.inputs) {
      const Standing input = standings_[pointer.get()];
      if (node.may_have_exchanged(*pointer)) continue;
      if (!is_opaque && input.exit != nullptr) {
        check_meeting(node, *pointer, *input.exit);
        result.exit = input.exit;
      }
      if (result.entry == nullptr) result.entry = input.entry;
      result.is_derived |= input.is_derived || (input.entry != nullptr && node.rounds());
      // A number keeps a tensor uniform, but may give a loss the factor of 1/ranks that it needs.
      const bool is_number = !pointer->needs_gradient && pointer->value.ndim() == 0;
      result.is_uniform &= input.is_uniform || (is_number && node.value.ndim() > 0);
    }
    result.is_uniform &= result.entry != nullptr;
    return result;
  }

  // `node` combines `outside`, which has left the region, with its other inputs.
  void check_meeting(const Node& node, const Node& outside, const Node& exit) {
    const bool is_linear = node.kind == OpKind::addition || !node.rounds();
    for (const auto& other : node.inputs) {
      const Standing input = standings_[other.get()];
      if (other.get() == &outside || input.entry == nullptr) continue;
      if (!is_linear) refuse_uncopied(node, exit);
      if (input.is_uniform) refuse_twice(node, *other, *input.entry);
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

  [[noreturn]] void refuse_uncopied(const Node& node, const Node& exit) const {
    refuse("backward: all ranks of group \"", Reducer::of(group_).name(), "\" share the result of ",
           exit.label(), ", but ", node.name,
           " gives each only its own part of the gradient; put a copy_to_region before it");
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
