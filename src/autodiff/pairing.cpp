// Checks that ranks which are about to add or gather a gradient all mean the same tensor.
//
// A copy or a scatter sends nothing in forward, so nothing pairs one rank's with another's.
// Backward takes each rank's ops latest first, and a collective joins whatever the ranks reach:
//
//     rank 0:  a = tanh(x);  b = tanh(y);      backward reaches b, then a
//     rank 1:  b = tanh(y);  a = tanh(x);      backward reaches a, then b
//
// If both a and b are copied to a region, rank 0's gradient of b would be added to rank 1's of a,
// and the shapes would not show it. So before each such collective, `check_over` does this:
//
// 1. Hash the tensor's values, which all ranks hold. That tells a from b, unless x equals y.
// 2. Look on the tape for twins: tensors with the same op, dtype, shape and values. If there are
//    any, also hash the graph around them.
// 3. Count the tensors of that op, dtype and shape that this rank made later but reached earlier.
//    That tells apart tensors on different tapes, if ranks call backward in different orders.
// 4. Exchange the three numbers, and throw if another rank's contradict this one's.

#include "autodiff/pairing.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_set>
#include <utility>

#include "autodiff/term_check.hpp"
#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/set_up.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

// The crossing of an op, if it goes from `from` to `to`.
const Crossing* crossing_of(const Node& node, Held from, Held to) {
  if (node.inputs.empty() || node.crossings.empty()) return nullptr;
  const Crossing& crossing = node.crossings.front();
  return crossing.from == from && crossing.to == to ? &crossing : nullptr;
}

const Crossing* scatter_of(const Node& node) {
  return crossing_of(node, Held::whole, Held::parts);
}

// The tensor that all ranks hold: a scatter's input, and any other op's result.
const Node& whole_of(const Node& node) {
  return scatter_of(node) != nullptr ? *node.inputs[0] : node;
}

std::string label_of(const Node& node) {
  return text(node.name, " (", describe(whole_of(node).value), ")");
}

// Whether the ranks' values of this input of `node` may differ, so that they cannot be compared.
bool may_differ_by_rank(const Node& node, const Node& input) {
  return node.may_have_exchanged(input) ||
         (!node.crossings.empty() && node.crossings.front().from == Held::parts);
}

// The name of the parameter that `node` is a view of, or nothing. Unless it is trained or lies on a
// group, each rank may have a name of its own for it.
std::string parameter_behind(const Node* node) {
  if (!node->is_of_parameter) return {};
  while (!node->inputs.empty()) node = node->inputs[0].get();
  return !node->crossings.empty() || node->optimizers > 0 ? node->name : "";
}

struct History {
  // How many tensors with the same label were made after this one, and reached before it.
  std::int64_t made_later = 0;
  bool has_twin = false;
};

// Notes that this rank reaches a tensor now, and compares it with the last few that it reached.
History record_visit(const GroupRef& group, const Node& node, std::int64_t values) {
  struct Visit {
    std::string label;
    std::int64_t values, position;
  };
  thread_local std::deque<Visit> visits;
  const Visit now{text(Reducer::of(group).name(), ' ', label_of(node)), values, node.position};
  History history;
  for (const Visit& past : visits) {
    if (past.label != now.label || past.position == now.position) continue;
    history.made_later += past.position > now.position ? 1 : 0;
    history.has_twin |= past.values == values;
  }
  visits.push_back(now);
  if (visits.size() > 256) visits.pop_front();
  return history;
}

// What a rank tells the others of the tensor that it has reached.
struct Identity {
  std::int64_t values;
  std::int64_t graph;  // 0 without twins.
  std::int64_t made_later;
};

}  // namespace

// Marks the inputs of copies, and through views the tensors behind those.
Pairing::Pairing(Tape tape) : tape_(std::move(tape)) {
  for (const Node* node : tape_) {
    const bool is_copy = crossing_of(*node, Held::whole, Held::copies) != nullptr;
    const bool is_copied_view = node->is_copied && !node->rounds();
    if (!is_copy && !is_copied_view) continue;
    for (const auto& input : node->inputs) {
      if (input->needs_gradient) input->is_copied = true;
    }
  }
}

void Pairing::check_identity(const Node& node, const Sum& terms) {
  for (const GroupRef& group : SumParts::groups(terms)) check_over(group, node);
}

void Pairing::check(const Node& node, const Sum& terms) {
  check_identity(node, terms);
  for (const GroupRef& group : SumParts::groups(terms)) require_common_terms(node, terms, group);
  if (const Crossing* scatter = scatter_of(node)) check_over(scatter->group, node);
}

void Pairing::check_over(const GroupRef& group, const Node& node) {
  if (by_label_.empty()) {
    for (const Node* known : tape_) by_label_[label_of(*known)].push_back(known);
  }
  const auto tensors_with = [&](std::int64_t values) {
    std::vector<const Node*> found = by_label_.at(label_of(node));
    std::erase_if(found, [&](const Node* one) { return value_hash(whole_of(*one)) != values; });
    return found;
  };

  // 1. The values.
  const Node& whole = whole_of(node);
  const std::int64_t values = value_hash(whole);
  // 2. The graph, if the values fit several tensors. `twins` includes `node`.
  const auto twins = tensors_with(values);
  const bool is_ambiguous = twins.size() > 1 && whole.value.numel() > 0;
  const std::int64_t graph = is_ambiguous ? graph_hash(node, twins) : 0;
  // 3. The order.
  const History history = record_visit(group, node, values);

  // 4. The comparison.
  const auto all = all_gather_list(Numbers{values, graph, history.made_later}, group,
                                   "gradient of " + node.name);
  // Elsewhere, an op of the user's may add up gradients of values that differ.
  const bool needs_same_values = node.is_copied || scatter_of(node) != nullptr;
  for (int rank = 0; rank < group.size(); ++rank) {
    const Identity theirs{all[rank][0], all[rank][1], all[rank][2]};
    const bool same_values = theirs.values == values;
    const bool is_out_of_order =
        theirs.made_later != history.made_later && (!same_values || history.has_twin);
    const bool is_another_of_mine = !same_values && !tensors_with(theirs.values).empty();
    const char* finding = nullptr;
    if (is_out_of_order || is_another_of_mine) {
      finding =
          "reach different tensors; make the ops, and call backward and grad, in the same order on "
          "all ranks";
    } else if (!same_values && needs_same_values) {
      finding =
          "hold different values; what is copied or scattered must be the same on all ranks, and "
          "be reached in the same order";
    } else if (same_values && theirs.graph != graph && theirs.graph != 0 && graph != 0) {
      finding =
          "may mean different tensors: several have these values, and the ranks made or used them "
          "in different orders";
    }
    if (finding == nullptr) continue;
    throw CommError(text("backward, at the gradient of ", label_of(node), ": ranks ",
                         std::min(rank, group.rank()), " and ", std::max(rank, group.rank()),
                         " of group \"", Reducer::of(group).name(), "\" ", finding));
  }
}

std::int64_t Pairing::value_hash(const Node& node) {
  const auto [known, is_new] = value_hashes_.try_emplace(&node);
  if (is_new) known->second = fingerprint(node.value);
  return known->second;
}

// For step 2: writes down how the twins were made and are used, in the order in which this rank
// made its ops, and hashes that text. A star marks which of the twins `node` is.
std::int64_t Pairing::graph_hash(const Node& node, const std::vector<const Node*>& twins) {
  // The twins and what they were made from, as far back as all ranks hold the same values.
  std::unordered_set<const Node*> ancestors(twins.begin(), twins.end());
  for (const Node* known : tape_) {
    for (const auto& input : known->inputs) {
      if (ancestors.contains(known) && !may_differ_by_rank(*known, *input))
        ancestors.insert(input.get());
    }
  }

  std::string lines;
  std::unordered_map<const Node*, std::size_t> numbers;  // Of the ancestors.
  std::unordered_map<const Node*, std::size_t>
      twin_of;                 // For each twin and view of one, which twin.
  std::set<std::string> uses;  // A rank may repeat one.
  const auto note_use = [&](const std::string& use) {
    if (uses.insert(use).second) lines += use;
  };
  for (const Node* twin : twins) twin_of.emplace(twin, twin_of.size());
  for (auto place = tape_.rbegin(); place != tape_.rend(); ++place) {
    const Node& op = **place;
    // A line for each ancestor: its op, and the number and values of each input.
    if (ancestors.contains(&op)) {
      numbers.emplace(&op, numbers.size());
      lines += text('\n', op.name, &op == &node ? "*" : "");
      for (const auto& input : op.inputs) {
        if (may_differ_by_rank(op, *input)) continue;
        lines += text(' ', numbers.contains(input.get()) ? numbers[input.get()] : 0, ':',
                      value_hash(*input));
      }
    }
    // A line for each region op that takes a twin or a view of one, and each weight that meets it.
    for (const auto& input : op.inputs) {
      if (!twin_of.contains(input.get())) continue;
      const std::size_t twin = twin_of[input.get()];
      if (!op.rounds()) twin_of.emplace(&op, twin);
      if (!op.crossings.empty()) note_use(text('\n', op.name, " of ", twin));
      for (const auto& other : op.inputs) {
        const std::string weight = parameter_behind(other.get());
        if (!weight.empty()) note_use(text('\n', weight, " meets ", twin));
      }
    }
  }
  return fingerprint(lines) | 1;  // Never 0.
}

}  // namespace goldshard
