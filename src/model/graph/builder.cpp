#include "model/graph/builder.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace goldshard::graph {
namespace {

// A copy, since adding a call moves the others.
Features features_of(Value x) {
  return x.graph->calls[x.id].features;
}

Features whole(std::int64_t size) {
  return {{{size}}};
}

Value add(Graph* graph, Call call) {
  graph->calls.push_back(std::move(call));
  return {graph, static_cast<ValueId>(graph->calls.size()) - 1};
}

// A call whose result has the features of its first input.
Value add_like(const Operation& op, const std::vector<Value>& inputs,
               const std::string& name = "") {
  Call call{op, name, {}, features_of(inputs.at(0))};
  for (const Value input : inputs) call.inputs.push_back(input.id);
  return add(inputs[0].graph, std::move(call));
}

Value traced(const std::string& name, Value x) {
  if (!x.graph->traced.emplace(name, x.id).second) throw Error("two modules trace " + name);
  if (std::string& first = x.graph->calls[x.id].traced_as; first.empty()) first = name;
  add_like(Name{}, {x}, name);
  return x;
}

std::string declare(Graph* graph, Weight weight) {
  return graph->weights.emplace_back(std::move(weight)).name;
}

Value add_module(const Scope& scope, const Operation& op, Value x, const Features& outputs,
                 const std::vector<std::string>& weights) {
  traced(scope.name + ".input", x);
  x.graph->calls[x.id].feeds_columns |= std::holds_alternative<Column>(op);
  return traced(scope.name + ".output", add(x.graph, {op, scope.name, {x.id}, outputs, weights}));
}

// The weight is split as whichever of `inputs` and `outputs` is.
std::vector<std::string> declare_linear(const Scope& scope, const Features& inputs,
                                        const Features& outputs, LinearForm form) {
  if (inputs.is_split == outputs.is_split)
    throw Error(scope.name + ": column and row layers must take turns");
  const int out_axis = form.layout == WeightLayout::out_in ? 0 : 1;
  Shape shape(2, inputs.size());
  shape[out_axis] = outputs.size();
  std::vector names{
      declare(scope.graph, {scope.name + ".weight", shape, outputs.is_split ? outputs : inputs,
                            outputs.is_split ? out_axis : 1 - out_axis})};
  if (form.bias)
    names.push_back(declare(scope.graph, {scope.name + ".bias", {outputs.size()}, outputs}));
  return names;
}

Value view(Value x, Form form) {
  Features features = features_of(x);
  features.form = form;
  return add(x.graph, {View{}, "", {x.id}, features});
}

std::vector<Value> take_parts(Value fused, const std::vector<Pieces>& each, bool is_interleaved) {
  Part op{0, {}, is_interleaved};
  for (const Pieces& part : each) op.widths.push_back(is_interleaved ? part.width : part.size());
  std::vector<Value> values;
  for (const Pieces& part : each) {
    values.push_back(add(fused.graph, {op, "", {fused.id}, {{part}, features_of(fused).is_split}}));
    ++op.index;
  }
  return values;
}

// Tensor ranks split the experts' width, and so all have the bias of `down`.
std::vector<std::string> declare_experts(const Scope& scope, std::int64_t count, std::int64_t width,
                                         std::int64_t hidden, const Experts& op) {
  std::vector<std::string> names;
  const auto add_weight = [&](const char* name, Shape shape, const Features& features, int axis) {
    if (shape.size() == 3 && op.layout == WeightLayout::in_out) {
      std::swap(shape[1], shape[2]);
      axis = 3 - axis;
    }
    Weight weight{(scope / name).name, shape, features, axis};
    weight.is_of_experts = true;
    names.push_back(declare(scope.graph, weight));
  };
  const Features both{
      op.is_interleaved ? std::vector{Pieces{width, 2}} : std::vector(2, Pieces{width}), true};
  add_weight("gate_up_proj", {count, 2 * width, hidden}, both, 1);
  add_weight("down_proj", {count, hidden, width}, {{{width}}, true}, 2);
  if (!op.has_biases) return names;
  add_weight("gate_up_proj_bias", {count, 2 * width}, both, 1);
  add_weight("down_proj_bias", {count, hidden}, whole(hidden), 1);
  return names;
}

void end_section(Value output) {
  std::vector<Section>& sections = output.graph->sections;
  const auto end = static_cast<ValueId>(output.graph->calls.size());
  sections.push_back({sections.empty() ? 0 : sections.back().end, end, output.id});
}

}  // namespace

Graph build_graph(const std::function<Value(const Scope& root)>& body) {
  Graph graph;
  end_section(traced("logits", body({&graph})));
  for (std::size_t i = 0; i < graph.weights.size(); ++i) {
    if (!graph.weight_index.emplace(graph.weights[i].name, i).second)
      throw Error("two modules have the weight " + graph.weights[i].name);
  }
  return graph;
}

Value blocks(const Scope& list, Value x, std::int64_t count, const Block& block) {
  list.graph->block_prefix = list.name + ".";
  end_section(x);
  for (std::int64_t layer = 0; layer < count; ++layer) {
    const Scope scope = list / text(layer);
    x = traced(scope.name + ".output", block(scope, traced(scope.name + ".input", x), layer));
    end_section(x);
  }
  return x;
}

Value token_embedding(const Scope& scope, const Shape& table, const TokenEmbedding& op,
                      const Scale& scale) {
  const auto weight = declare(scope.graph, {scope.name + ".weight", table, {{{table[0]}}, true}});
  const Value rows = add(scope.graph, {op, scope.name, {}, whole(table[1]), {weight}});
  return traced(scope.name + ".output", scaled(rows, scale));
}

Value position_embedding(const Scope& scope, const Shape& table) {
  scope.graph->position_limit = table[0];
  const auto weight = declare(scope.graph, {scope.name + ".weight", table, whole(table[0]), 0,
                                            Weight::Sees::own_positions});
  return traced(scope.name + ".output",
                add(scope.graph, {PositionEmbedding{}, scope.name, {}, whole(table[1]), {weight}}));
}

Value output_layer(Value x, bool is_tied) {
  const Scope scope{x.graph, "lm_head"};
  const Weight table = x.graph->token_table();
  x.graph->is_tied = is_tied;
  if (!is_tied) return column(scope, x, table.features.parts);
  return add_module(scope, Column{WeightLayout::out_in}, x, table.features, {table.name});
}

Value norm(const Scope& scope, Value x, const Norm& op) {
  const Features features = features_of(x);
  Weight bias{scope.name + ".bias", {}, features};
  if (features.form != Form::flat) {
    bias.features = whole(features.parts[0].width);
    bias.sees = Weight::Sees::own_heads;
  } else if (!features.is_split) {
    bias.sees = Weight::Sees::own_positions;
  } else if (op.kind != Norm::Kind::rms) {
    throw Error(scope.name + ": only a plain RMS norm can cross ranks");
  }
  bias.shape = {bias.features.size()};
  Weight gain = bias;
  gain.name = scope.name + ".weight";
  gain.neutral = op.kind == Norm::Kind::offset_rms ? 0 : 1;
  std::vector weights{declare(scope.graph, gain)};
  if (op.kind == Norm::Kind::layer) weights.push_back(declare(scope.graph, bias));
  return add_module(scope, op, x, features, weights);
}

Value head_norm(const Scope& scope, Value x, const Norm& op, Form form) {
  return view(norm(scope, view(x, form), op), Form::flat);
}

Value column(const Scope& scope, Value x, const std::vector<Pieces>& outputs, LinearForm form) {
  const Features features{outputs, true};
  return add_module(scope, Column{form.layout}, x, features,
                    declare_linear(scope, features_of(x), features, form));
}

Value row(const Scope& scope, Value x, LinearForm form) {
  const Features features = whole(x.graph->token_table().shape[1]);
  return add_module(scope, Row{form.layout}, x, features,
                    declare_linear(scope, features_of(x), features, form));
}

Value replicated(const Scope& scope, Value x, const std::vector<std::int64_t>& widths,
                 bool has_bias, const Replicated& op) {
  Features features;
  for (const std::int64_t width : widths) features.parts.push_back({width});
  Weight weight{scope.name + ".weight",
                {features.size(), features_of(x).size()},
                features,
                0,
                Weight::Sees::own_positions};
  weight.is_wide = op.is_wide;
  std::vector names{declare(scope.graph, weight)};
  weight.name = scope.name + ".bias";
  weight.shape.pop_back();
  if (has_bias) names.push_back(declare(scope.graph, weight));
  return add_module(scope, op, x, features, names);
}

std::vector<Value> parts(Value fused) {
  return take_parts(fused, features_of(fused).parts, false);
}

std::vector<Value> interleaved_parts(Value fused, const std::vector<std::int64_t>& widths) {
  std::vector each(widths.size(), features_of(fused).parts.at(0));
  for (std::size_t i = 0; i < widths.size(); ++i) each[i].width = widths[i];
  return take_parts(fused, each, true);
}

Value attention(const Scope& scope, const std::vector<Value>& qkv, const Attention& op,
                Sinks sinks) {
  Graph& graph = *scope.graph;
  const std::int64_t heads = features_of(qkv.at(0)).parts[0].count;
  graph.heads = std::max(graph.heads, heads);
  if (op.rope) graph.long_from.insert(op.rope->long_from);
  const Value result = add_like(op, qkv, scope.name);
  Call& call = graph.calls[result.id];
  call.features.parts[0].width = features_of(qkv.at(2)).parts[0].width;
  if (sinks == Sinks::per_head)
    call.weights = {declare(&graph, {scope.name + ".sinks", {heads}, {{{heads}}, true}})};
  return result;
}

Value activate(const Activation& activation, const std::vector<Value>& inputs) {
  return add_like(activation, inputs);
}

Value mixture(const Scope& scope, Value x, std::int64_t count, std::int64_t width,
              const Experts& op, const char* router) {
  Graph* graph = scope.graph;
  graph->experts = count;
  graph->can_balance = !op.is_sigmoid();
  graph->calls[x.id].feeds_columns = true;
  const Features features = features_of(x);
  const Value logits = replicated(scope / router, x, {count}, op.has_biases, {op.is_sigmoid()});

  const std::string name = (scope / "experts").name;
  std::vector weights = declare_experts(scope / "experts", count, width, features.size(), op);
  if (op.is_sigmoid()) {
    Weight correction{(scope / router / "e_score_correction_bias").name, {count}, whole(count)};
    correction.is_wide = correction.is_buffer = true;
    weights.push_back(declare(graph, correction));
  }
  traced(name + ".input", x);
  return traced(name + ".output", add(graph, {op, name, {x.id, logits.id}, features, weights}));
}

Value operator+(Value a, Value b) {
  return add_like(Add{}, {a, b});
}

Value scaled(Value x, const Scale& op) {
  return op.factor == 1 ? x : add_like(op, {x});
}

Value softcap(Value x, std::optional<double> cap) {
  return cap ? add_like(Softcap{*cap}, {x}) : x;
}

Value dropout(const Scope& scope, Value x) {
  return add_like(Dropout{}, {x}, scope.name);
}

}  // namespace goldshard::graph
