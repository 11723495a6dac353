#include "verify/replay/step.hpp"

#include "core/text.hpp"
#include "verify/replay/parts.hpp"
#include "weights/weight_files.hpp"

namespace goldshard::replay {
namespace {

// Half of a block: x + dropout(row(middle(columns(norm(x))))). Names follow the block's.
struct Branch {
  std::string norm;
  std::vector<std::string> columns;
  std::string row;
  std::optional<std::string> dropout = {};
};

struct Names {
  std::string tokens;
  std::optional<std::string> positions;
  std::string blocks;
  Branch attention;
  std::string attention_dropout;
  Branch mlp;
  std::string final_norm;
};

Names names_of(Architecture architecture) {
  if (architecture == Architecture::gpt2) {
    return {
        "transformer.wte",    "transformer.wpe",
        "transformer.h.",     {".ln_1", {".attn.c_attn"}, ".attn.c_proj", ".attn.resid_dropout"},
        ".attn.attn_dropout", {".ln_2", {".mlp.c_fc"}, ".mlp.c_proj", ".mlp.dropout"},
        "transformer.ln_f"};
  }
  return {"model.embed_tokens",
          std::nullopt,
          "model.layers.",
          {".input_layernorm",
           {".self_attn.q_proj", ".self_attn.k_proj", ".self_attn.v_proj"},
           ".self_attn.o_proj"},
          ".self_attn",
          {".post_attention_layernorm", {".mlp.gate_proj", ".mlp.up_proj"}, ".mlp.down_proj"},
          "model.norm"};
}

Part residual_branch(Step& step, const std::string& block, const Branch& branch, NodeId x,
                     const std::function<Junction(const std::vector<NodeId>&)>& make_middle) {
  std::vector<std::string> column_names;
  for (const std::string& name : branch.columns) column_names.push_back(block + name);
  const Part normed = normalization(step, block + branch.norm, x);
  const Columns spread_out = columns(step, column_names, normed.output);
  const Junction middle = make_middle(spread_out.outputs);
  const Part joined = row(step, block + branch.row, middle.output);
  const Part dropped = branch.dropout ? dropout(step, block + *branch.dropout, joined.output)
                                      : Part{joined.output, std::identity()};
  return {sum_of(step, x, dropped.output), [=, &step, name = block + branch.norm](NodeId dy) {
            const NodeId own = normed.backward(
                spread_out.backward(middle.backward(joined.backward(dropped.backward(dy)))));
            return step.label(sum_of(step, dy, own), name + ".input.grad",
                              {{own, "the gradient through their own module alone"}});
          }};
}

Part block(Step& step, const Names& names, std::int64_t layer, NodeId x) {
  const std::string name = text(names.blocks, layer);
  const AttentionSite site{layer, name + names.attention_dropout,
                           name + names.attention.row + ".input"};
  const Part first = residual_branch(step, name, names.attention, step.label(x, name + ".input"),
                                     [&](const auto& in) { return attention(step, site, in); });
  const Part second = residual_branch(step, name, names.mlp, first.output,
                                      [&](const auto& in) { return activation(step, in); });
  return {step.label(second.output, name + ".output"), [=, &step](NodeId dy) {
            const NodeId dx =
                first.backward(second.backward(step.label(dy, name + ".output.grad")));
            return step.label(dx, name + ".input.grad");
          }};
}

Lookup embeddings(Step& step, const Names& names) {
  Lookup tokens = token_embedding(step, names.tokens);
  if (!names.positions) return tokens;
  const Lookup positions = position_embedding(step, *names.positions);
  const Part dropped =
      dropout(step, "transformer.drop", sum_of(step, tokens.output, positions.output));
  return {dropped.output, [=](NodeId dy, const std::optional<TiedUse>& tied) {
            const NodeId dx = dropped.backward(dy);
            positions.backward(dx, std::nullopt);
            tokens.backward(dx, tied);
          }};
}

void add_weight(Step& step, const std::string& name) {
  const NodeId master = step.given(name);
  step.nodes[master].narrow_roundings = 1;
  step.weights[name] = step.add({{master}, [dtype = step.setting.recipe.dtype](const Values& in) {
                                   return cast(in[0], dtype);
                                 }});
}

void forward_and_backward(Step& step, const Names& names, NodeId labels) {
  const ModelConfig& config = step.setting.config;
  const Lookup embedded = embeddings(step, names);
  std::vector<Part> blocks;
  NodeId x = embedded.output;
  for (std::int64_t layer = 0; layer < config.layers; ++layer)
    x = blocks.emplace_back(block(step, names, layer, x)).output;
  const Part normed = normalization(step, names.final_norm, x);
  if (config.tie_embeddings)
    step.weights["lm_head.weight"] = step.weights.at(names.tokens + ".weight");
  const Columns head = columns(step, {"lm_head"}, normed.output);

  const NodeId dlogits = cross_entropy(step, step.label(head.outputs[0], "logits"), labels);
  NodeId dx =
      step.label(normed.backward(head.backward({dlogits})), names.final_norm + ".input.grad");
  for (auto part = blocks.rbegin(); part != blocks.rend(); ++part) dx = part->backward(dx);
  embedded.backward(
      dx, config.tie_embeddings ? std::optional(TiedUse{normed.output, dlogits}) : std::nullopt);
}

}  // namespace

NodeId Step::given(const std::string& name) {
  const auto read = [name, &source = setting](const Values&) { return source.golden(name); };
  return label(add({.inputs = {}, .compute = read, .role = Role::given}), name);
}

void Step::set_gradient(const std::string& parameter, Node node) {
  gradients[parameter] = label(add(std::move(node)), parameter + ".grad");
}

std::function<Tensor(const Operands&)> Step::roundings(double count) const {
  return [count, p = precision](const Operands& at) { return rounded(at.result, p, count); };
}

Graph step_graph(const Setting& setting) {
  Step step{{}, setting, computing_in(setting.recipe.dtype)};
  step.input_ids = step.given("input_ids");
  const NodeId labels = step.given("labels");
  std::vector<std::string> parameters;
  for (const auto& [name, shape] : parameter_shapes(setting.config))
    add_weight(step, parameters.emplace_back(name));
  forward_and_backward(step, names_of(setting.config.architecture), labels);
  update(step, parameters);
  return {std::move(step.nodes), std::move(step.labels)};
}

std::vector<std::string> execution_order(const ModelConfig& config, const Recipe& recipe) {
  const Setting setting{config, recipe};
  std::vector<std::string> names;
  for (const Label& label : step_graph(setting).labels) names.push_back(label.name);
  return names;
}

std::optional<std::string> parameter_of(const std::string& name) {
  for (const std::string_view kind : {".weight", ".bias"}) {
    const std::size_t at = name.rfind(kind);
    if (at != std::string::npos) return name.substr(0, at + kind.size());
  }
  return std::nullopt;
}

}  // namespace goldshard::replay
