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

// The tensor that all ranks hold.
const Node& subject_of(const Node& node) {
  return scatter_of(node) != nullptr ? *node.inputs[0] : node;
}

std::string label_of(const Node& node) {
  return text(node.name, " (", describe(subject_of(node).value), ")");
}

// Whether the ranks' values of this input of `node` may differ, so that they cannot be compared.
bool is_boundary(const Node& node, const Node& input) {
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

struct Turn {
  std::int64_t overtaken = 0;  // By so many tensors like it, which were made later.
  bool has_twin = false;
};

// Notes that this rank takes up a tensor now, and compares it with the last few before it.
Turn take_turn(const GroupRef& group, const Node& node, std::int64_t bits) {
  struct Visit {
    std::string kind;
    std::int64_t bits, position;
  };
  thread_local std::deque<Visit> visits;
  const Visit now{text(Reducer::of(group).name(), ' ', label_of(node)), bits, node.position};
  Turn turn;
  for (const Visit& past : visits) {
    if (past.kind != now.kind || past.position == now.position) continue;
    turn.overtaken += past.position > now.position ? 1 : 0;
    turn.has_twin |= past.bits == bits;
  }
  visits.push_back(now);
  if (visits.size() > 256) visits.pop_front();
  return turn;
}

}  // namespace

Pairing::Pairing(Tape tape) : tape_(std::move(tape)) {
  for (const Node* node : tape_) {
    if (crossing_of(*node, Held::whole, Held::copies) == nullptr &&
        (node->rounds() || !node->is_copied))
      continue;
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
  const Node& subject = subject_of(node);
  const std::vector<const Node*>& rivals = by_label_.at(label_of(node));
  const auto with_bits = [&](std::int64_t bits) {
    std::vector<const Node*> found = rivals;
    std::erase_if(found, [&](const Node* rival) { return bits_of(subject_of(*rival)) != bits; });
    return found;
  };
  const auto twins = with_bits(bits_of(subject));
  const bool is_ambiguous = twins.size() > 1 && subject.value.numel() > 0;
  const Turn turn = take_turn(group, node, bits_of(subject));
  const Numbers mine{bits_of(subject), is_ambiguous ? outline(node, twins) : 0, turn.overtaken};
  const auto all = all_gather_list(mine, group, "gradient of " + node.name);

  // An op of the user's may add up gradients of values that differ.
  const bool must_agree = node.is_copied || &subject != &node;
  for (int rank = 0; rank < group.size(); ++rank) {
    const Numbers& theirs = all[rank];
    const char* finding = nullptr;
    const bool is_out_of_turn = theirs[2] != mine[2] && (theirs[0] != mine[0] || turn.has_twin);
    if (is_out_of_turn || (theirs[0] != mine[0] && !with_bits(theirs[0]).empty())) {
      finding =
          "reach different tensors; make the ops, and call backward and grad, in the same order on "
          "all ranks";
    } else if (theirs[0] != mine[0] && must_agree) {
      finding =
          "hold different values; what is copied or scattered must be the same on all ranks, and "
          "be reached in the same order";
    } else if (theirs[0] == mine[0] && theirs[1] != mine[1] && theirs[1] != 0 && mine[1] != 0) {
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

std::int64_t Pairing::bits_of(const Node& node) {
  const auto [known, is_new] = bits_.try_emplace(&node);
  if (is_new) known->second = fingerprint(node.value);
  return known->second;
}

// A hash of how the twins were made and are used: their ancestors, their views and copies, and the
// weights that those meet, all in order.
std::int64_t Pairing::outline(const Node& node, const std::vector<const Node*>& twins) {
  std::unordered_set<const Node*> ancestors(twins.begin(), twins.end());
  for (const Node* known : tape_) {
    for (const auto& input : known->inputs) {
      if (ancestors.contains(known) && !is_boundary(*known, *input)) ancestors.insert(input.get());
    }
  }

  std::string lines;
  std::unordered_map<const Node*, std::size_t> numbers;  // Of the ancestors.
  std::unordered_map<const Node*, std::size_t> shows;    // The twin that a view shows.
  std::set<std::string> uses;                            // A rank may repeat one.
  const auto note_use = [&](const std::string& use) {
    if (uses.insert(use).second) lines += use;
  };
  for (const Node* twin : twins) shows.emplace(twin, shows.size());
  for (auto place = tape_.rbegin(); place != tape_.rend(); ++place) {
    const Node& op = **place;
    if (ancestors.contains(&op)) {
      numbers.emplace(&op, numbers.size());
      lines += text('\n', op.name, &op == &node ? "*" : "");
      for (const auto& input : op.inputs) {
        if (is_boundary(op, *input)) continue;
        lines += text(' ', numbers.contains(input.get()) ? numbers[input.get()] : 0, ':',
                      bits_of(*input));
      }
    }
    for (const auto& input : op.inputs) {
      if (!shows.contains(input.get())) continue;
      const std::size_t twin = shows[input.get()];
      if (!op.rounds()) shows.emplace(&op, twin);
      if (!op.crossings.empty()) note_use(text('\n', op.name, " of ", twin));
      for (const auto& other : op.inputs) {
        const std::string weight = parameter_behind(other.get());
        if (!weight.empty()) note_use(text('\n', weight, " meets ", twin));
      }
    }
  }
  return fingerprint(lines) | 1;
}

}  // namespace goldshard
