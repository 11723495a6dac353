#include <goldshard/autodiff/variable.hpp>

#include <algorithm>
#include <atomic>
#include <utility>

#include "autodiff/node.hpp"
#include "autodiff/pairing.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// Only the order within a thread matters, so sharing this counter tells ranks nothing.
std::atomic<std::int64_t> next_position = 0;

std::shared_ptr<Node> op_node(OpKind kind, std::string name, Tensor result,
                              const std::vector<Variable>& inputs) {
  auto node = std::make_shared<Node>(std::move(name), std::move(result));
  node->kind = kind;
  for (const Variable& input : inputs) {
    node->inputs.push_back(Node::of(input));
    node->needs_gradient = node->needs_gradient || Node::of(input)->needs_gradient;
  }
  if (node->needs_gradient) return node;
  for (const auto& input : std::exchange(node->inputs, {})) {
    if (node->may_have_exchanged(*input)) continue;
    if (inputs.size() == 1 && kind != OpKind::transfer)
      node->indexing.mask_fits = input->indexing.mask_fits;
    for (const Crossing& crossing : input->crossings) {
      if (crossing.to == Held::parts && node->crossing(crossing.group) == nullptr)
        node->crossings.push_back(crossing);
    }
  }
  return node;
}

}  // namespace

Node::Node(std::string op_name, Tensor result)
    : name(std::move(op_name)), value(std::move(result)), position(next_position++) {}

// A loop, since nested destructors would overflow the stack on a long chain of ops.
Node::~Node() {
  while (!inputs.empty()) {
    const std::shared_ptr<Node> input = std::move(inputs.back());
    inputs.pop_back();
    if (input.use_count() > 1) continue;
    inputs.insert(inputs.end(), input->inputs.begin(), input->inputs.end());
    input->inputs.clear();
  }
}

void Node::claim() {
  if (const std::optional<int> other = writer.claim()) {
    refuse(
        "this rank shares ", name, ", ", describe(value), ", with rank ", *other,
        ", but each needs a gradient of its own; make it inside the function that run_ranks calls");
  }
}

const Crossing* Node::crossing(const GroupRef& group) const {
  for (const Crossing& known : crossings) {
    if (known.group.members() == group.members()) return &known;
  }
  return nullptr;
}

DType Node::gradient_dtype() const {
  return is_of_parameter ? wide_dtype(value.dtype()) : value.dtype();
}

std::string Node::label() const {
  return text(name, " (", describe(value), ")");
}

Variable::Variable(Tensor value) : node_(std::make_shared<Node>("input", std::move(value))) {
  require_float("Variable", node_->value);
  node_->needs_gradient = true;
}

Variable::Variable(std::shared_ptr<Node> node) : node_(std::move(node)) {}

Tensor Variable::value() const {
  return node_->value;
}
const Shape& Variable::shape() const {
  return node_->value.shape();
}
DType Variable::dtype() const {
  return node_->value.dtype();
}

Tensor Variable::grad() const {
  if (!node_->needs_gradient) refuse("grad: a constant has no gradient");
  if (!node_->inputs.empty()) {
    refuse("grad: only inputs keep their gradient, and this is the result of ", node_->name,
           "; use on_gradient to see it");
  }
  node_->claim();
  const Sum terms = node_->gradient.value_or(Sum::zero(shape()));
  if (!node_->is_of_parameter) Pairing({node_.get()}).check_identity(*node_, terms);
  check_input_gradient(*node_, value(), terms, dtype());
  return terms.round(dtype());
}

void Variable::clear_grad() const {
  node_->claim();
  node_->gradient.reset();
  node_->sources.clear();
  node_->uses.clear();
  node_->local_terms.clear();
  node_->fault.clear();
  node_->stages.reset();
}

void Variable::on_gradient(std::function<void(const Tensor&)> observer) const {
  if (!observer) refuse("on_gradient: the observer is empty");
  node_->claim();
  node_->observers.push_back(std::move(observer));
}

Variable constant(Tensor value) {
  return Node::wrap(op_node(OpKind::local, "constant", std::move(value), {}));
}

Variable record(OpKind kind, std::string name, Tensor result, const std::vector<Variable>& inputs,
                std::function<Gradients(const Tensor&)> derivative) {
  if (!derivative) refuse(name, ": the derivative is empty");
  auto node = op_node(kind, std::move(name), std::move(result), inputs);
  if (node->needs_gradient) node->from_rounded = std::move(derivative);
  return Node::wrap(std::move(node));
}

Variable record_view(OpKind kind, std::string name, Tensor result,
                     const std::vector<Variable>& inputs,
                     std::function<Gradients(const Sum&)> derivative) {
  if (!derivative) refuse(name, ": the derivative is empty");
  auto node = op_node(kind, std::move(name), std::move(result), inputs);
  if (!node->needs_gradient) return Node::wrap(std::move(node));
  node->from_terms = std::move(derivative);
  node->is_of_parameter = std::all_of(
      node->inputs.begin(), node->inputs.end(),
      [](const auto& input) { return input->is_of_parameter || !input->needs_gradient; });
  return Node::wrap(std::move(node));
}

Variable record(std::string name, Tensor result, const std::vector<Variable>& inputs,
                std::function<Gradients(const Tensor&)> derivative) {
  return record(OpKind::unknown, std::move(name), std::move(result), inputs, std::move(derivative));
}

Variable record_view(std::string name, Tensor result, const std::vector<Variable>& inputs,
                     std::function<Gradients(const Sum&)> derivative) {
  return record_view(OpKind::unknown, std::move(name), std::move(result), inputs,
                     std::move(derivative));
}

std::function<Tensor()> saved(const Variable& weight) {
  if (Node::of(weight)->fetch) return Node::of(weight)->fetch;
  return [value = weight.value()] { return value; };
}

Variable crossed(const Crossing& crossing, const Variable& result) {
  if (crossing.group.size() == 1) return result;
  std::vector<Crossing>& all = Node::of(result)->crossings;
  std::erase_if(all, [&](const Crossing& known) { return overlap(known.group, crossing.group); });
  all.push_back(crossing);
  return result;
}

Variable indexed(const Indexing& indexing, const Variable& result) {
  Node::of(result)->indexing = indexing;
  return result;
}

}  // namespace goldshard
