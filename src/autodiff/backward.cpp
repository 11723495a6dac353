#include <algorithm>
#include <unordered_set>
#include <utility>

#include <goldshard/autodiff/variable.hpp>

#include "autodiff/node.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

// Everything that `output` depends on and that needs a gradient, latest first.
std::vector<Node*> tape_behind(Node* output) {
  std::vector<Node*> tape{output};
  std::unordered_set<Node*> seen{output};
  for (std::size_t i = 0; i < tape.size(); ++i) {
    for (const auto& input : tape[i]->inputs) {
      if (input->needs_gradient && seen.insert(input.get()).second) tape.push_back(input.get());
    }
  }
  std::sort(tape.begin(), tape.end(), [](Node* a, Node* b) { return a->position > b->position; });
  return tape;
}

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

void run_backward(Node& node) {
  const Sum terms = node.gradient.value_or(Sum::zero(node.value.shape()));
  if (!node.from_rounded && !node.observers.empty()) (void)round_and_show(node, terms);
  if (node.inputs.empty()) return;

  node.gradient.reset();
  const Gradients gradients =
      node.from_rounded ? node.from_rounded(round_and_show(node, terms)) : node.from_terms(terms);
  if (gradients.size() != node.inputs.size()) {
    refuse("backward: ", node.name, " has ", node.inputs.size(), " inputs, but gave ",
           gradients.size(), " gradients");
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Node& input = *node.inputs[i];
    if (gradients[i].shape() != input.value.shape()) {
      refuse("backward: ", node.name, " gave a gradient of shape ", gradients[i].shape(),
             " for its input ", describe(input.value));
    }
    if (input.needs_gradient) add_terms(input, gradients[i]);
  }
}

}  // namespace

void backward(const Variable& output, const Tensor& seed) {
  Node& root = *Node::of(output);
  if (!root.needs_gradient) refuse("backward: the output depends on constants alone");
  if (seed.shape() != output.shape() || seed.dtype() != output.dtype()) {
    refuse("backward: the seed is ", describe(seed), ", but the output is ",
           describe(output.value()));
  }
  const std::vector<Node*> tape = tape_behind(&root);
  for (Node* node : tape) node->claim();
  add_terms(root, Sum::rounded(seed));
  for (Node* node : tape) run_backward(*node);
}

void backward(const Variable& output) {
  if (output.value().numel() != 1) {
    refuse("backward: ", describe(output.value()), " is not a scalar, so it needs a seed");
  }
  backward(output, ones(output.shape(), output.dtype()));
}

}  // namespace goldshard
