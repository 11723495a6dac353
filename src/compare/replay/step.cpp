#include "compare/replay/step.hpp"

#include "compare/replay/parts.hpp"

namespace goldshard::replay {
namespace {

Replayed replay(Step& step, const Site& site, const graph::Name&) {
  return {step.label(site.inputs[0], site.call.name), [](NodeId dy) { return NodeIds{dy}; }};
}

// What the calls that read a value have passed back to it, the last call first.
class Gradient {
 public:
  void add(const Use& use, NodeId share) {
    const graph::Call& call = *use.call;
    own_[call.name + ".input"] = share;
    if (!call.is<graph::Column>() && !call.is<graph::Part>()) return shares_.push_back(share);
    std::vector<Use>& together = call.is<graph::Part>() ? parts_ : columns_;
    together.insert(together.begin(), use);
  }

  void add_name(const std::string& name) { names_.push_back(name); }

  // Adds the shares up, and labels the sum.
  NodeId finish(Step& step, const graph::Call& source) {
    if (!parts_.empty()) shares_.push_back(joined_parts(step, parts_));
    if (columns_.size() == 1) shares_.push_back(own_.at(columns_[0].call->name + ".input"));
    if (columns_.size() > 1) shares_.push_back(column_input_gradient(step, columns_));
    if (shares_.empty()) throw Error("nothing uses the result of " + source.name);
    NodeId total = shares_[0];
    for (std::size_t i = 1; i < shares_.size(); ++i) {
      const bool is_joint = i + 1 == shares_.size() && !columns_.empty();
      total = sum_of(step, total, shares_[i], is_joint ? static_cast<double>(columns_.size()) : 1);
    }
    for (const std::string& name : names_) {
      std::vector<Alternative> others;
      if (source.is<graph::PositionEmbedding>()) others = sums_over_samples(step, total);
      if (const auto own = own_.find(name); own != own_.end() && own->second != total)
        others.push_back({own->second, "the gradient through their own module alone"});
      step.label(total, name + ".grad", others);
    }
    return total;
  }

 private:
  NodeIds shares_;
  std::vector<Use> columns_;
  std::vector<Use> parts_;
  std::map<std::string, NodeId> own_;  // By the name of the reader's input.
  std::vector<std::string> names_;
};

std::vector<Replayed> forward(Step& step) {
  std::vector<Replayed> results;
  for (const graph::Call& call : step.model.calls) {
    Site site{call, {}};
    for (const graph::ValueId input : call.inputs) site.inputs.push_back(results[input].output);
    results.push_back(std::visit([&](const auto& op) { return replay(step, site, op); }, call.op));
  }
  return results;
}

void backward(Step& step, const std::vector<Replayed>& results, NodeId dlogits) {
  std::vector<Gradient> gradients(results.size());
  gradients[step.model.sections.back().output].add({&step.model.calls.back(), dlogits}, dlogits);
  for (auto id = std::ssize(results) - 1; id >= 0; --id) {
    const graph::Call& call = step.model.calls[id];
    if (call.is<graph::Name>()) {
      gradients[call.inputs[0]].add_name(call.name);
      continue;
    }
    const NodeId dy = gradients[id].finish(step, call);
    const NodeIds shares = results[id].backward(dy);
    for (std::size_t i = 0; i < shares.size(); ++i)
      gradients[call.inputs[i]].add({&call, dy}, shares[i]);
  }
}

void add_weight(Step& step, const graph::Weight& weight) {
  const NodeId master = step.given(weight.name);
  step.nodes[master].narrow_roundings = 1;
  const DType dtype = weight.is_wide ? DType::f32 : step.setting.recipe.dtype;
  step.weights[weight.name] =
      step.add(moved(master, [=](const Tensor& x) { return cast(x, dtype); }));
}

}  // namespace

NodeId Step::given(const std::string& name) {
  Node node =
      own_node({}, [name, &source = setting](const OpCall&) { return source.golden(name); });
  node.role = Role::given;
  return label(add(node), name);
}

Node Step::entry(const std::string& op, Inputs inputs, const Fitting& fitting) const {
  return entry_node(setting, find_op(op), std::move(inputs), fitting);
}

void Step::set_gradient(const graph::Call& call, int index, NodeId node) {
  add_token_mistakes(*this, nodes[node], call);
  gradients[call.weights[index]] = label(node, call.weights[index] + ".grad");
}

Stddev Step::roundings(double count) const {
  return [count, p = precision](const OpCall&, const Tensor& y) { return rounded(y, p, count); };
}

StepGraph step_graph(const Setting& setting) {
  Step step{{}, setting, *setting.config.graph, computing_in(setting.recipe.dtype)};
  step.input_ids = step.given("input_ids");
  const NodeId labels = step.given("labels");
  for (const graph::Weight& weight : step.model.weights) add_weight(step, weight);
  const std::vector<Replayed> results = forward(step);
  if (setting.recipe.router_loss != 0) add_balancing(step);
  backward(step, results, cross_entropy(step, results.back().output, labels));
  update(step);
  return {std::move(step.nodes), std::move(step.labels)};
}

std::vector<std::string> execution_order(const ModelConfig& config, const Recipe& recipe) {
  const Setting setting{config, recipe};
  std::vector<std::string> names;
  for (const Label& label : step_graph(setting).labels) names.push_back(label.name);
  return names;
}

}  // namespace goldshard::replay
