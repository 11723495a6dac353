#include "train/interpreter.hpp"

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/heads.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/norms.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"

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
  Interpreter(const Stage& stage, const Pass& pass)
      : stage_(stage),
        graph_(stage.graph()),
        pass_(pass),
        tensor_(stage.groups().tensor),
        length_(pass.input.ids.size(1)),
        positions_(stage.layout().positions(stage.rank(), length_)) {
    if (stage.layout().sequence_parallel) sequence_axis_ = 1;
  }

  Variable run(const graph::Section& section, const std::optional<Variable>& input) {
    if (input) values_.emplace(std::prev(&section)->output, *input);
    for (graph::ValueId id = section.begin; id < section.end; ++id) {
      call_ = &graph_.calls[id];
      values_.emplace(id, std::visit(*this, call_->op));
    }
    return values_.at(section.output);
  }

  Variable operator()(const graph::TokenEmbedding& op) {
    announce(call_->name + ".output");
    return VocabParallelEmbedding::from_shards(Embedding(weight(), op.padding), tensor_,
                                               {.sequence_axis = sequence_axis_})(pass_.input.ids);
  }

  // Each sample looks its rows up itself. Broadcasting one lookup would round the table's gradient
  // once for each rank's samples.
  Variable operator()(const graph::PositionEmbedding&) {
    return Embedding(weight())(slice(pass_.input.positions, 1, positions_));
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
    return ColumnParallelLinear::from_shards(
        stage_.linear(*call_, op.layout), tensor_,
        {.precision = precision()})(with_all_positions(call_->inputs[0]));
  }

  Variable operator()(const graph::Row& op) {
    announce(call_->name + ".output");
    return RowParallelLinear::from_shards(
        stage_.linear(*call_, op.layout), tensor_,
        {.sequence_axis = sequence_axis_, .precision = precision()})(input());
  }

  Variable operator()(const graph::View&) { return values_.at(call_->inputs[0]); }

  Variable operator()(const graph::Part& op) {
    if (op.is_interleaved) {
      const std::int64_t width = call_->features.parts[0].width;
      return slice(in_pieces(input(), op.count * width), 3,
                   {op.index * width, (op.index + 1) * width});
    }
    std::vector<std::int64_t> sizes;
    for (const Range part : held(graph_.input(*call_).features)) sizes.push_back(part.size());
    return slice(input(), 2, range_of(sizes, op.index));
  }

  Variable operator()(const graph::Attention& op) {
    const graph::Pieces queries = call_->features.parts[0];
    const HeadSplit heads(queries.count, graph_.input(*call_, 1).features.parts[0].count, tensor_);
    std::vector<Variable> qkv;
    for (const int i : {0, 1, 2}) {
      Variable x = in_pieces(input(i), queries.width);
      if (op.rope && i < 2) {
        x = rotary(x, op.rope->frequencies(pass_.input.last_position >= op.rope->long_from),
                   {.positions = pass_.input.positions, .scale = op.rope->scale, .partial = true});
      }
      announce(graph_.name_of(call_->inputs[i]));
      qkv.push_back(i == 0 ? x : heads.for_each_query_head(with_past(text(call_->name, i), x)));
    }
    const Slice scores = Slice({pass_.global_batch, queries.count, length_, qkv[1].shape()[1]})
                             .with(0, pass_.samples)
                             .with(1, heads.query_heads());
    return attention(qkv[0], qkv[1], qkv[2],
                     {.scale = op.scale,
                      .dropout = dropout_at(scores),
                      .window = op.window,
                      .softcap = op.softcap,
                      .mask = pass_.input.key_mask(),
                      .documents = pass_.input.documents});
  }

  Variable operator()(graph::Activation kind) {
    using enum graph::Activation;
    const Variable x = input();
    const Variable y = kind == gelu_tanh  ? goldshard::gelu_tanh(x)
                       : kind == gelu_erf ? gelu(x)
                       : kind == silu     ? goldshard::silu(x)
                                          : goldshard::relu(x);
    return call_->inputs.size() == 1 ? y : y * input(1);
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

  Variable operator()(const graph::Dropout&) { return dropout(input(), dropout_at(place())); }

  Variable operator()(const graph::Name&) {
    const Variable& x = values_.at(call_->inputs[0]);
    if (!pass_.trace) return x;
    const auto record = [trace = pass_.trace, call = call_, at = place()](const char* suffix,
                                                                          const Tensor& value) {
      trace({call->name + suffix, call->features.arrange(flat(value)), at});
    };
    record("", x.value());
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
    if (!pass_.linear_format || !call_->name.starts_with(graph_.block_prefix)) return std::nullopt;
    return LowPrecision{*pass_.linear_format, pass_.scale_rule};
  }

  [[nodiscard]] std::vector<Range> held(const graph::Features& features) const {
    return features.held(stage_.layout(), stage_.rank());
  }

  // Where this rank's part of the call's result lies.
  [[nodiscard]] Slice place() const {
    const graph::Features& features = call_->features;
    const Slice rows = Slice(features.shape(pass_.global_batch, length_)).with(0, pass_.samples);
    return features.is_split ? rows.with(features.axis(), held(features))
                             : rows.with(1, positions_);
  }

  // Gathered once for all its uses, so that its gradient is one sum.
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
    return slice(copy_to_region(with_all_positions(id), tensor_), *sequence_axis_, positions_);
  }

  [[nodiscard]] Variable with_past(const std::string& name, const Variable& fresh) const {
    if (pass_.cache == nullptr) return fresh;
    const auto [entry, is_first] = pass_.cache->try_emplace(name, fresh.value());
    if (!is_first) entry->second = concatenate({entry->second, fresh.value()}, 1);
    return constant(entry->second);
  }

  [[nodiscard]] DropoutOptions dropout_at(const Slice& at) const {
    DropoutOptions options{pass_.dropout, {pass_.seed, call_->name, pass_.step}, at};
    if (pass_.trace && pass_.dropout != 0) {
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
  Range positions_;  // Of values that are not split by features.
  std::optional<int> sequence_axis_;
  const graph::Call* call_ = nullptr;
  std::map<graph::ValueId, Variable> values_;
  std::map<graph::ValueId, Variable> gathered_;
};

}  // namespace

Variable forward(const Stage& stage, const Pass& pass, std::optional<Variable> input) {
  for (const graph::Section& section : stage.sections()) {
    input = Interpreter(stage, pass).run(section, input);
    // Decoding has no backward pass, so the tape need not keep activations or decoded weights.
    if (pass.cache != nullptr) input = constant(input->value());
  }
  return input.value();
}

}  // namespace goldshard
