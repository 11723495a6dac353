#include <algorithm>
#include <unordered_set>
#include <utility>

#include <goldshard/autodiff/variable.hpp>

#include "autodiff/node.hpp"
#include "autodiff/pairing.hpp"
#include "autodiff/region_check.hpp"
#include "core/text.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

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

Gradients derive(const Node& node, const Sum& terms) {
  Gradients gradients =
      node.from_rounded ? node.from_rounded(round_and_show(node, terms)) : node.from_terms(terms);
  if (gradients.size() != node.inputs.size()) {
    refuse("backward: ", node.name, " has ", node.inputs.size(), " inputs, but gave ",
           gradients.size(), " gradients");
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].shape() == node.inputs[i]->value.shape()) continue;
    refuse("backward: ", node.name, " gave a gradient of shape ", gradients[i].shape(),
           " for its input ", describe(node.inputs[i]->value));
  }
  return gradients;
}

void run_backward(Node& node, Pairing& pairing, const std::optional<SourceTracker>& tracker) {
  const Sum terms = node.gradient.value_or(Sum::zero(node.value.shape()));
  const bool rounds = node.rounds() && !node.inputs.empty();
  if (rounds || !node.observers.empty()) pairing.check(node, terms);
  if (rounds && tracker) require_one_rounding(node, terms, node.gradient_dtype());
  if (!node.from_rounded && !node.observers.empty()) (void)round_and_show(node, terms);
  if (node.inputs.empty()) return;

  node.gradient.reset();
  const Gradients gradients = derive(node, terms);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Node& input = *node.inputs[i];
    if (!input.needs_gradient) continue;
    add_terms(input, gradients[i]);
    if (tracker) tracker->note(node, input, gradients[i]);
  }
  node.sources.clear();
}

void run_from(const Variable& output, const Tensor& seed, std::optional<DType> rounded_early) {
  Node& root = *Node::of(output);
  if (!root.needs_gradient) refuse("backward: the output depends on constants alone");
  if (seed.shape() != output.shape() || seed.dtype() != output.dtype()) {
    refuse("backward: the seed is ", describe(seed), ", but the output is ",
           describe(output.value()));
  }
  const Tape tape = tape_behind(root);
  for (Node* node : tape) node->claim();
  check_regions(tape);
  for (Node* node : tape) {
    if (!node->inputs.empty()) {
      node->gradient.reset();  // An earlier pass may have thrown halfway.
      node->sources.clear();
    } else if (node->gradient && node->optimizers == 0) {
      SumParts::fold_if_heavy(*node->gradient);  // It may be frozen, and grow for ever.
    }
  }

  Pairing pairing(tape);
  std::optional<SourceTracker> tracker;
  if (is_strict()) tracker.emplace(tape).note_seed(root, rounded_early);
  add_terms(root, Sum::rounded(seed));
  for (Node* node : tape) run_backward(*node, pairing, tracker);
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

void check_input_gradient(const Node& input, const Sum& terms, DType dtype) {
  if (!input.fault.empty()) refuse(input.fault);
  for (const GroupRef& group : SumParts::groups(terms)) {
    if (input.crossing(group) == nullptr) require_common_terms(input, terms, group);
  }
  if (is_strict()) require_one_rounding(input, terms, dtype);
}

void backward(const Variable& output, const Tensor& seed) {
  run_from(output, seed, std::nullopt);
}

void backward_from_receiver(const Variable& output, const Tensor& gradient) {
  run_from(output, gradient, gradient.dtype());
}

void backward(const Variable& output) {
  if (output.value().numel() != 1) {
    refuse("backward: ", describe(output.value()), " is not a scalar, so it needs a seed");
  }
  backward(output, ones(output.shape(), output.dtype()));
}

}  // namespace goldshard
