#include "train/interpreter.hpp"

#include <memory>
#include <utility>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/context.hpp>
#include <goldshard/parallel/heads.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/norms.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/node.hpp"
#include "core/meter.hpp"
#include "core/text.hpp"
#include "judge/ops/activations.hpp"
#include "parallel/placement.hpp"

// Every op but a view rounds its gradient, so each call must be the same ops under every layout.
namespace goldshard {
namespace {

// [B, T, n · width] as [B, T, n, width], and back.
Variable in_pieces(const Variable& x, std::int64_t width) {
  return reshape(x, {x.shape()[0], x.shape()[1], x.shape()[2] / width, width});
}

template <class T>
T flat(const T& x) {
  const Shape& s = x.shape();
  return s.size() == 3 ? x : reshape(x, {s[0], s[1], s[2] * s[3]});
}

// Runs one section. Its values are this rank's part of [B, T, features] or [B, T, heads, D],
// whatever their form. Readers flatten them, since tracing a view would round its gradient twice.
class Interpreter {
 public:
  // A section that is recomputed has traced its values before.
  Interpreter(const Stage& stage, const Pass& pass, bool is_repeated)
      : stage_(stage),
        graph_(stage.graph()),
        pass_(pass),
        tensor_(stage.groups().tensor),
        length_(pass.input.ids.size(1)),
        context_(length_, stage.groups().context, stage.layout().cp_order),
        positions_(stage.layout().positions(stage.rank(), length_)),
        traces_values_(pass.trace && !is_repeated) {
    if (stage.layout().sequence_parallel) sequence_axis_ = 1;
  }

  Variable run(const graph::Section& section, const std::optional<Variable>& input) {
    const Metered metered(MemoryUse::activations);
    const Gathered weights(stage_.parameters_of(section));
    if (input) values_.emplace(std::prev(&section)->output, *input);
    for (graph::ValueId id = section.begin; id < section.end; ++id) {
      call_ = &graph_.calls[id];
      values_.emplace(id, std::visit(*this, call_->op));
    }
    return values_.at(section.output);
  }

  Variable operator()(const graph::TokenEmbedding& op) {
    announce(call_->name + ".output");
    return VocabParallelEmbedding::from_shards(
        Embedding(weight(), op.padding), tensor_,
        {.sequence_axis = sequence_axis_})(context_.own(pass_.input.ids));
  }

  // Each sample looks its rows up itself. Broadcasting one lookup would round the table's gradient
  // once for each rank's samples.
  Variable operator()(const graph::PositionEmbedding&) {
    const Tensor& all = pass_.input.positions;
    return Embedding(weight())(slice(all, Slice(all.shape()).with(1, positions_)));
  }

  Variable operator()(const graph::Norm& op) {
    const auto normalized = [&](const Variable& x) {
      using enum graph::Norm::Kind;
      if (op.kind == layer) return layer_norm(x, weight(), weight(1), op.eps);
      return op.kind == rms ? rms_norm(x, weight(), op.eps) : offset_rms_norm(x, weight(), op.eps);
    };
    const graph::Features& features = call_->features;
    if (features.form != graph::Form::flat)
      return normalized(in_pieces(input(), features.parts[0].width));
    if (!features.is_split) return normalized(input());
    announce(call_->name + ".statistic");
    return sharded_rms_norm(input(), weight(), tensor_, op.eps);
  }

  Variable operator()(const graph::Column& op) {
    const Variable x = with_all_positions(call_->inputs[0]);
    if (stage_.is_quantized(*call_))
      return constant(stage_.quantized(*call_, x.value()).round(x.dtype()));
    return ColumnParallelLinear::from_shards(stage_.linear(*call_, op.layout), tensor_,
                                             {.precision = precision()})(x);
  }

  Variable operator()(const graph::Row& op) {
    announce(call_->name + ".output");
    if (stage_.is_quantized(*call_)) {
      const Tensor x = input().value();
      return constant(round_row_sum(stage_.quantized(*call_, x), x.dtype(), tensor_, sequence_axis_,
                                    call_->weights[0]));
    }
    return RowParallelLinear::from_shards(
        stage_.linear(*call_, op.layout), tensor_,
        {.sequence_axis = sequence_axis_, .precision = precision()})(input());
  }

  Variable operator()(const graph::Replicated& op) {
    return stage_.linear(*call_,
                         WeightLayout::out_in)(op.is_wide ? cast(input(), DType::f32) : input());
  }

  Variable operator()(const graph::View&) { return values_.at(call_->inputs[0]); }

  Variable operator()(const graph::Part& op) {
    std::vector<std::int64_t> sizes = op.widths;
    if (op.is_interleaved) {
      const std::int64_t width = graph_.input(*call_).features.parts[0].width;
      return slice(in_pieces(input(), width), 3, range_of(sizes, op.index));
    }
    if (call_->features.is_split) {
      sizes.clear();
      for (const Range part : held(graph_.input(*call_).features)) sizes.push_back(part.size());
    }
    return slice(input(), 2, range_of(sizes, op.index));
  }

  Variable operator()(const graph::Attention& op) {
    const graph::Pieces queries = call_->features.parts[0];
    const HeadSplit heads(queries.count, graph_.input(*call_, 1).features.parts[0].count, tensor_);
    const bool is_latent = call_->inputs.size() > 3;
    std::vector<Variable> qkv;
    for (const int i : {0, 1, 2}) {
      Variable x = in_pieces(input(i), graph_.input(*call_, i).features.parts[0].width);
      if (op.rope && i < 2 && !is_latent) x = rotated(x, *op.rope);
      announce(graph_.name_of(call_->inputs[i]));
      if (i > 0) x = for_own_queries(heads.for_each_query_head(of_whole_row(i, x)));
      qkv.push_back(x);
    }
    if (is_latent) add_shared_key(qkv[0], qkv[1], op.rope.value());
    std::optional<Variable> sinks;
    if (!call_->weights.empty()) sinks = weight();
    const std::int64_t keys = qkv[1].shape()[1];
    std::vector<Range> places;
    for (const Range own : context_.positions())
      places.push_back({own.begin + keys - length_, own.end + keys - length_});
    const Slice scores = Slice({pass_.global_batch, queries.count, length_, keys})
                             .with(0, pass_.samples)
                             .with(1, heads.query_heads())
                             .with(2, context_.positions());
    return attention(qkv[0], qkv[1], qkv[2],
                     {.scale = op.scale,
                      .dropout = dropout_at(scores),
                      .window = op.window,
                      .softcap = op.softcap,
                      .mask = pass_.input.key_mask(),
                      .documents = pass_.input.documents,
                      .query_places = places,
                      .sinks = sinks});
  }

  Variable operator()(const graph::Activation& op) {
    const Variable y = find_activation(op.name).layer(input());
    return call_->inputs.size() == 1 ? y : y * input(1);
  }

  Variable operator()(const graph::Experts& op) {
    const Variable x = with_all_positions(call_->inputs[0]);
    const Routing routing = routed(with_all_positions(call_->inputs[1]), op);
    const auto gate = [&op](const Variable& g, const Variable& up) {
      return op.clamp ? clamped_swiglu(g, up, *op.clamp)
                      : find_activation(op.activation.name).layer(g) * up;
    };
    ExpertOptions options{gate, op.layout, op.is_interleaved};
    if (op.has_biases) {
      options.gate_up_bias = weight(2);
      options.down_bias = weight(3);
    }
    const auto experts = Experts::from_shards(weight(), weight(1), stage_.groups(), options);
    announce(call_->name);
    const Variable y = experts(x, routing.experts,
                               op.is_narrow ? cast(routing.weights, x.dtype()) : routing.weights);
    return sequence_axis_ ? scatter_to_region(y, tensor_, *sequence_axis_, Split::balanced) : y;
  }

  Variable operator()(const graph::Add&) {
    const Variable first = input(0);
    return first + input(1);
  }

  Variable operator()(const graph::Scale& op) {
    const Variable x = input();
    return x * op.factor_in(x.dtype());
  }

  Variable operator()(const graph::Softcap& op) { return softcap(input(), op.cap); }

  Variable operator()(const graph::Dropout&) {
    return dropout(input(), dropout_at(place(call_->features)));
  }

  Variable operator()(const graph::Name&) {
    const Variable& x = values_.at(call_->inputs[0]);
    if (!pass_.trace) return x;
    const auto record = [trace = pass_.trace, call = call_, at = place(call_->features)](
                            const char* suffix, const Tensor& value) {
      trace({call->name + suffix, call->features.arrange(flat(value)), at});
    };
    if (traces_values_) record("", x.value());
    // `explain` only wants names, and showing it a section's input gradient can cost an all-reduce.
    if (pass_.on_subject && Node::of(x)->inputs.empty()) return x;
    // In f16 the unscaled gradient would underflow, which is why it was scaled.
    x.on_gradient([record, scale = pass_.loss_scale](const Tensor& gradient) {
      record(".grad", scale == 1 ? gradient : cast(gradient, DType::f32) / scale);
    });
    return x;
  }

 private:
  [[nodiscard]] const Parameter& weight(int i = 0) const {
    return stage_.parameter(call_->weights[i]);
  }

  [[nodiscard]] std::optional<LowPrecision> precision() const {
    if (!pass_.linear_format || !graph_.is_linear_in_block(*call_)) return std::nullopt;
    return LowPrecision{*pass_.linear_format, pass_.scale_rule, context_};
  }

  [[nodiscard]] std::vector<Range> held(const graph::Features& features) const {
    return features.held(stage_.layout(), stage_.rank());
  }

  // Where this rank's part of a value lies.
  [[nodiscard]] Slice place(const graph::Features& features) const {
    const Slice rows = Slice(features.shape(pass_.global_batch, length_)).with(0, pass_.samples);
    if (!features.is_split) return rows.with(1, positions_);
    return rows.with(features.axis(), held(features))
        .with(features.position_axis(), context_.positions());
  }

  // This rank's share of what `with_all_positions` gives.
  template <class T>
  [[nodiscard]] T own_share(const T& x) const {
    if (!sequence_axis_) return x;
    return slice(x, 1, stage_.layout().share(stage_.rank(), Axis::tensor, x.shape()[1]));
  }

  [[nodiscard]] Variable rotated(const Variable& x, const graph::Rope& rope) const {
    return rotary(x, rope.frequencies(pass_.input.last_position >= rope.long_from),
                  {.positions = context_.own(pass_.input.positions),
                   .scale = rope.scale,
                   .partial = true,
                   .pairs = rope.pairs});
  }

  // Attention's input i, at the positions of all context ranks and of the cache.
  [[nodiscard]] Variable of_whole_row(int i, const Variable& own) const {
    return with_past(text(call_->name, i), context_.gather(own));
  }

  [[nodiscard]] Variable for_own_queries(const Variable& keys) const {
    return copy_to_region(keys, stage_.groups().context, EqualTerms::add);
  }

  // Every tensor rank turns the whole shared key, whose gradient is one sum over all heads.
  void add_shared_key(Variable& q, Variable& k, const graph::Rope& rope) {
    const Variable key = rotated(unsqueeze(with_all_positions(call_->inputs[3]), 2), rope);
    announce(graph_.name_of(call_->inputs[3]));
    const Variable copy = copy_to_region(of_whole_row(3, key), tensor_, EqualTerms::add);
    const std::vector<Variable> halves = split(q, 3, {k.shape()[3], key.shape()[3]});
    q = concatenate({halves[0], rotated(halves[1], rope)}, 3);
    k = concatenate({k, for_own_queries(take(copy, 2, zeros({k.shape()[2]}, DType::i64)))}, 3);
  }

  [[nodiscard]] Routing routed(const Variable& logits, const graph::Experts& op) const {
    Tensor scores = logits.value();
    if (op.is_sigmoid()) {
      const Tensor correction = stage_.parameter(call_->weights.back()).value();
      scores = within_best_groups(sigmoid(scores) + correction, op.groups);
    }
    const Tensor chosen = choose_experts(scores, op.per_token);
    if (traces_values_) {
      pass_.trace({graph_.input(*call_, 1).name + ".indices", own_share(chosen),
                   place({{{op.per_token}}})});
    }
    RouteOptions options{.normalize = op.normalizes, .sigmoid = op.is_sigmoid(), .scale = op.scale};
    if (pass_.tally == nullptr && !pass_.balancing_gradient) return route(logits, chosen, options);
    const Tensor is_counted = context_.own(pass_.input.is_real.value());
    if (const auto& gradient = pass_.balancing_gradient)
      options.probability_gradient = cast(unsqueeze(is_counted, -1), DType::f32) * *gradient;
    Routing routing = route(logits, chosen, options);
    if (pass_.tally != nullptr) pass_.tally->add(routing, is_counted);
    return routing;
  }

  // Those of this rank's queries. Gathered once for all its uses, so that its gradient is one sum.
  Variable with_all_positions(graph::ValueId id) {
    if (!sequence_axis_) return values_.at(id);
    if (!gathered_.contains(id)) {
      announce(graph_.name_of(id));
      gathered_.emplace(id, gather_from_region(values_.at(id), tensor_, *sequence_axis_));
    }
    return gathered_.at(id);
  }

  Variable input(int i = 0) {
    const graph::ValueId id = call_->inputs[i];
    if (!sequence_axis_ || !graph_.calls[id].feeds_columns) return flat(values_.at(id));
    return own_share(copy_to_region(with_all_positions(id), tensor_));
  }

  [[nodiscard]] Variable with_past(const std::string& name, const Variable& fresh) const {
    if (pass_.cache == nullptr) return fresh;
    const auto [entry, is_first] = pass_.cache->try_emplace(name, fresh.value());
    if (!is_first) entry->second = concatenate({entry->second, fresh.value()}, 1);
    return constant(entry->second);
  }

  [[nodiscard]] DropoutOptions dropout_at(const Slice& at) const {
    DropoutOptions options{pass_.dropout, {pass_.seed, call_->name, pass_.step}, at};
    if (traces_values_ && pass_.dropout != 0) {
      pass_.trace({call_->name + ".dropout_mask", dropout_mask(at.local_shape(), options), at});
    }
    return options;
  }

  void announce(const std::string& subject) const {
    if (pass_.on_subject) pass_.on_subject(subject);
  }

  const Stage& stage_;
  const graph::Graph& graph_;
  const Pass& pass_;
  const Group& tensor_;
  std::int64_t length_;
  ContextSplit context_;
  std::vector<Range> positions_;  // Of values that are not split by features.
  bool traces_values_;
  std::optional<int> sequence_axis_;
  const graph::Call* call_ = nullptr;
  std::map<graph::ValueId, Variable> values_;
  std::map<graph::ValueId, Variable> gathered_;
};

Variable recomputed(const Stage& stage, const Pass& pass, const graph::Section& block,
                    const Variable& input) {
  const auto run = [&stage, pass, &block, has_run = std::make_shared<bool>()](const Variable& x) {
    Variable y = Interpreter(stage, pass, std::exchange(*has_run, true)).run(block, x);
    if (pass.on_subject) pass.on_subject("");
    return y;
  };
  return recompute(run, input);
}

}  // namespace

Variable forward(const Stage& stage, const Pass& pass, std::optional<Variable> input) {
  for (const graph::Section& section : stage.sections()) {
    const bool is_block = input && &section != &stage.graph().sections.back();
    input = stage.layout().recompute && is_block
                ? recomputed(stage, pass, section, *input)
                : Interpreter(stage, pass, false).run(section, input);
    // Decoding has no backward pass, so the tape need not keep activations or decoded weights.
    if (pass.cache != nullptr) input = constant(input->value());
  }
  return input.value();
}

}  // namespace goldshard
