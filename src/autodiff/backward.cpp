#include <algorithm>
#include <optional>
#include <tuple>
#include <unordered_set>
#include <utility>
#include <vector>

#include <goldshard/autodiff/variable.hpp>

#include "autodiff/node.hpp"
#include "autodiff/pairing.hpp"
#include "autodiff/region_check.hpp"
#include "autodiff/term_check.hpp"
#include "core/text.hpp"
#include "tensor/set_up.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

// The pipeline whose backward pass is running. `recompute` starts further passes inside it.
thread_local std::optional<GroupRef> running_stages;

void add_terms(Node& node, const Sum& terms) {
  if (node.gradient) {
    *node.gradient += terms;
  } else {
    node.gradient = terms;
  }
}

Tensor round_and_show(const Node& node, const Sum& terms) {
  Tensor gradient = terms.round(node.value.dtype(), {.tag = "gradient of " + node.name});
  for (const auto& observer : node.observers) observer(gradient);
  return gradient;
}

// `dy` is the total of `terms`, if the op takes that.
Gradients derive(const Node& node, const Sum& terms, const std::optional<Tensor>& dy) {
  Gradients gradients = dy ? node.from_rounded(*dy) : node.from_terms(terms);
  if (gradients.size() != node.inputs.size()) {
    refuse("backward: ", node.name, " has ", node.inputs.size(), " inputs, but gave ",
           gradients.size(), " gradients");
  }
  // The dense run rounds this gradient later, and only then.
  if (node.kind == OpKind::transfer && !SumParts::is_rounded(terms)) {
    for (Sum& gradient : gradients) gradient = SumParts::keeping_underflow(gradient);
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].shape() == node.inputs[i]->value.shape()) continue;
    refuse("backward: ", node.name, " gave a gradient of shape ", gradients[i].shape(),
           " for its input ", describe(node.inputs[i]->value));
  }
  return gradients;
}

void run_backward(Node& node, const PossibleRepeats& possible_repeats, Pairing& pairing,
                  const std::optional<SourceTracker>& tracker) {
  const Sum terms = node.gradient.value_or(Sum::zero(node.value.shape()));
  const bool rounds = node.rounds() && !node.inputs.empty();
  if (rounds || !node.observers.empty()) pairing.check(node, terms);
  if (rounds && tracker) require_one_rounding(node, terms, node.gradient_dtype());
  if (!node.from_rounded && !node.observers.empty()) (void)round_and_show(node, terms);
  if (node.inputs.empty()) return;

  node.gradient.reset();
  std::optional<Tensor> dy;
  if (node.from_rounded) dy = round_and_show(node, terms);
  const Gradients gradients = derive(node, terms, dy);
  check_exit(node, terms, dy, gradients[0]);
  pass_on_uses(node, possible_repeats, dy);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Node& input = *node.inputs[i];
    if (!input.needs_gradient) continue;
    add_terms(input, gradients[i]);
    if (tracker) tracker->note(node, i, gradients[i]);
  }
  node.sources.clear();
}

void lighten_inputs(const Tape& tape) {
  for (Node* node : tape) {
    if (node->lighten) {
      node->lighten(node->gradient);
    } else if (node->inputs.empty() && node->gradient) {
      SumParts::fold_if_heavy(*node->gradient);
    }
  }
}

// The first of the tape is the output.
void run_tape(const Tape& tape, const Sum& seed, std::optional<DType> rounded_early,
              const PossibleRepeats& possible_repeats) {
  Pairing pairing(tape);
  std::optional<SourceTracker> tracker;
  if (is_strict()) tracker.emplace(tape).note_seed(*tape[0], rounded_early);
  add_terms(*tape[0], seed);
  for (Node* node : tape) run_backward(*node, possible_repeats, pairing, tracker);
}

std::pair<Tape, PossibleRepeats> checked_tape(const Variable& output) {
  const Tape tape = tape_behind(*Node::of(output));
  for (Node* node : tape) node->claim();
  const PossibleRepeats possible_repeats = check_regions(tape);
  for (Node* node : tape) {
    if (running_stages && node->is_of_parameter) node->stages = running_stages;
    if (node->inputs.empty()) continue;
    node->gradient.reset();  // An earlier pass may have thrown halfway.
    node->sources.clear();
    node->uses.clear();
  }
  return {tape, possible_repeats};
}

void run_from(const Variable& output, const Tensor& seed, std::optional<DType> rounded_early) {
  if (!Node::of(output)->needs_gradient) refuse("backward: the output depends on constants alone");
  if (seed.shape() != output.shape() || seed.dtype() != output.dtype()) {
    refuse("backward: the seed is ", describe(seed), ", but the output is ",
           describe(output.value()));
  }
  const auto [tape, possible_repeats] = checked_tape(output);
  lighten_inputs(tape);  // Not afterwards, since most steps have no second pass.
  run_tape(tape, Sum::rounded(seed), rounded_early, possible_repeats);
}

// The terms that pass through `block` from `dy` to a fresh `input`. It gave `y` before.
Sum pass_again(const std::function<Variable(const Variable&)>& block, const Variable& input,
               const Tensor& y, const Sum& dy) {
  Node& first = *Node::of(input);
  const Variable output = block(input);
  if (output.shape() != y.shape() || fingerprint(output.value()) != fingerprint(y))
    refuse(
        "recompute: the block gave other values the second time; it must depend on its input and "
        "its weights alone");
  // A view of a parameter from outside the block may hold terms that the outer pass still needs.
  std::vector<std::tuple<Node*, std::optional<Sum>, Sources, std::vector<CopyUse>>> waiting;
  for (Node* node : tape_behind(*Node::of(output))) {
    if (node->position >= first.position || node->inputs.empty()) continue;
    if (!node->is_of_parameter)
      refuse("recompute: the block uses ", node->label(),
             ", whose gradient would be rounded in pieces; compute that inside the block");
    waiting.emplace_back(node, node->gradient, node->sources, node->uses);
  }
  const auto [tape, possible_repeats] = checked_tape(output);
  run_tape(tape, dy, std::nullopt, possible_repeats);
  for (const auto& [node, gradient, sources, uses] : waiting) {
    node->uses = uses;
    node->gradient = gradient;
    node->sources = sources;
  }
  Sum terms = std::exchange(first.gradient, std::nullopt).value_or(Sum::zero(input.shape()));
  lighten_inputs(tape);
  return terms;
}

}  // namespace

Tape tape_behind(const Node& output) {
  Tape tape{const_cast<Node*>(&output)};
  std::unordered_set<Node*> seen{tape[0]};
  for (std::size_t i = 0; i < tape.size(); ++i) {
    for (const auto& input : tape[i]->inputs) {
      if (input->needs_gradient && seen.insert(input.get()).second) tape.push_back(input.get());
    }
  }
  std::sort(tape.begin(), tape.end(), [](Node* a, Node* b) { return a->position > b->position; });
  return tape;
}

void check_input_gradient(const Node& input, const Tensor& held, const Sum& terms, DType dtype) {
  if (!input.fault.empty()) refuse(input.fault);
  require_shard_if_local(input);
  for (const GroupRef& group : SumParts::groups(terms)) {
    if (input.is_data_parallel(group)) continue;
    const bool is_replica =
        input.is_of_parameter && (input.is_copied || input.crossing(group) != nullptr);
    require_common_terms(input, terms, group, is_replica ? fingerprint(held) : 0);
  }
  if (is_strict()) require_one_rounding(input, terms, dtype);
}

void backward(const Variable& output, const Tensor& seed) {
  run_from(output, seed, std::nullopt);
}

void backward_in_stage(const Variable& output, const Tensor& seed, const GroupRef& stages) {
  struct Restore {
    std::optional<GroupRef> before;
    ~Restore() { running_stages = before; }
  };
  const Restore restore{running_stages};
  if (stages.size() > 1) running_stages = stages;
  const bool is_last = stages.rank() + 1 == stages.size();
  run_from(output, seed, is_last ? std::nullopt : std::optional(seed.dtype()));
}

void backward(const Variable& output) {
  if (output.value().numel() != 1) {
    refuse("backward: ", describe(output.value()), " is not a scalar, so it needs a seed");
  }
  backward(output, ones(output.shape(), output.dtype()));
}

Variable recompute(const std::function<Variable(const Variable&)>& block, const Variable& x) {
  const auto fresh = [value = x.value(), is_wanted = Node::of(x)->needs_gradient] {
    return is_wanted ? Variable(value) : constant(value);
  };
  Variable output = block(fresh());
  if (!Node::of(output)->needs_gradient) return output;
  // The block's weights need their gradients even if its input does not.
  const Variable input = Node::of(x)->needs_gradient ? x : Variable(x.value());
  Variable result = record_view("recompute", output.value(), {input},
                                [block, fresh, y = output.value()](const Sum& dy) {
                                  return Gradients{pass_again(block, fresh(), y, dy)};
                                });
  Node::of(result)->is_of_parameter = false;
  Node::of(result)->recomputes = true;
  return result;
}

}  // namespace goldshard
