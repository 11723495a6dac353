#include "train/modules.hpp"

#include <cmath>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/regions.hpp>

#include "train/kv_cache.hpp"
#include "weights/packed_weight.hpp"

namespace goldshard {
namespace {

Features of_heads(std::int64_t count, Range held, std::int64_t head_dim) {
  return {count * head_dim, {{held.begin * head_dim, held.end * head_dim}}};
}

// A weight whose axis of `features` is split, and whose other axis is `width` long.
Slice weight_slice(const Features& features, std::int64_t width, int split_axis) {
  const Shape shape = split_axis == 0 ? Shape{features.total, width} : Shape{width, features.total};
  return Slice(shape).with(split_axis, features.held);
}

template <class Function>
Module recorded(const std::string& name, Function function) {
  return [=](const Pass& pass, const Variable& x) {
    return pass.record(name + ".output", function(pass.record(name + ".input", x)));
  };
}

}  // namespace

Builder::Builder(const ModelSource& source, const ParallelGroups& groups,
                 const ModelOptions& options)
    : source_(source),
      groups_(groups),
      options_(options),
      heads_(config().heads, config().kv_heads, groups.tensor) {}

Features Builder::balanced(std::int64_t size) const {
  return {size, shard_ranges(size, groups_.tensor, {.split = Split::balanced})};
}

Features Builder::query_features() const {
  return of_heads(config().heads, heads_.query_heads(), config().head_dim);
}
Features Builder::kv_features() const {
  return of_heads(config().kv_heads, heads_.owned_kv_heads(), config().head_dim);
}
Features Builder::mlp_features() const {
  return balanced(config().intermediate_size);
}
Features Builder::vocabulary() const {
  return balanced(config().vocab_size);
}

std::optional<int> Builder::sequence_axis() const {
  return options_.sequence_parallel ? std::optional(1) : std::nullopt;
}

Parameter Builder::load(const std::string& name, const Slice& part, ParameterOptions options) {
  options.dtype = options_.dtype;
  options.slice = part;
  return parameters_.emplace_back(name, source_.read(name, part), std::move(options));
}

Parameter Builder::split(const std::string& name, const Slice& part) {
  return load(name, part, {.split_over = {groups_.tensor}});
}

// For weights between the regions, where under sequence parallelism each rank sees other tokens.
Parameter Builder::replicated(const std::string& name, const Shape& shape) {
  return load(name, Slice(shape),
              {.summed_over = {options_.sequence_parallel ? groups_.tensor : Group()}});
}

Builder::Weight Builder::block_weight(const std::string& name, const Slice& part,
                                      WeightLayout layout) {
  if (!options_.quantization) {
    return
        [=, weight = split(name, part)](const auto& bias) { return Linear(weight, bias, layout); };
  }
  const PackedWeight packed(source_, name, part, layout == WeightLayout::out_in ? 1 : 0,
                            options_.dtype, *options_.quantization);
  return [=, group = groups_.tensor](const auto& bias) {
    const Shard decoded = packed.decode();
    return Linear(Parameter(name, decoded.value, {.slice = decoded.slice, .split_over = {group}}),
                  bias);
  };
}

Parameter Builder::token_table(const std::string& name) {
  if (!token_table_) {
    const Group sharers = config().tie_embeddings ? groups_.ends : Group();
    token_table_ = load(name + ".weight", weight_slice(vocabulary(), config().hidden_size, 0),
                        {.split_over = {groups_.tensor}, .summed_over = {sharers}});
  }
  return *token_table_;
}

Lookup Builder::token_embedding(const std::string& name) {
  const auto layer =
      VocabParallelEmbedding::from_shards(Embedding(token_table(name), config().padding_id),
                                          groups_.tensor, {.sequence_axis = sequence_axis()});
  return [=](const Pass& pass) { return pass.record(name + ".output", layer(pass.input_ids)); };
}

Lookup Builder::position_embedding(const std::string& name) {
  const Embedding layer(
      replicated(name + ".weight", {config().max_positions, config().hidden_size}));
  return [=](const Pass& pass) {
    // Each sample looks its rows up itself. Broadcasting one lookup would round the table's
    // gradient once for each rank's samples.
    const Range own{pass.first_position + pass.positions.begin,
                    pass.first_position + pass.positions.end};
    const Tensor ids = broadcast_to(arange(own), {pass.samples.size(), pass.positions.size()});
    return pass.record(name + ".output", layer(ids));
  };
}

Module Builder::layer_norm(const std::string& name) {
  const Parameter weight = replicated(name + ".weight", {config().hidden_size});
  const Parameter bias = replicated(name + ".bias", {config().hidden_size});
  return recorded(name, [=, eps = config().norm_eps](const Variable& x) {
    return goldshard::layer_norm(x, weight, bias, eps);
  });
}

Module Builder::rms_norm(const std::string& name) {
  const Parameter weight = replicated(name + ".weight", {config().hidden_size});
  return recorded(name, [=, eps = config().norm_eps](const Variable& x) {
    return goldshard::rms_norm(x, weight, eps);
  });
}

Entry Builder::entry() const {
  return [group = groups_.tensor, axis = sequence_axis()](const Variable& x) {
    return Entering{x, axis ? gather_from_region(x, group, *axis) : x};
  };
}

Column Builder::column(const std::string& name, const Features& outputs,
                       const std::function<Linear()>& local) const {
  return [=, group = groups_.tensor](const Pass& pass, const Entering& x) {
    const auto layer = ColumnParallelLinear::from_shards(local(), group);
    pass.record(name + ".input", x.outside);
    return pass.record(name + ".output", layer(x.inside), pass.inside_region(outputs));
  };
}

Column Builder::column(const std::string& name, const Features& outputs, LinearForm form) {
  const int axis = form.layout == WeightLayout::out_in ? 0 : 1;
  const Weight with_bias = block_weight(
      name + ".weight", weight_slice(outputs, config().hidden_size, axis), form.layout);
  std::optional<Parameter> bias;
  if (form.bias) bias = split(name + ".bias", Slice({outputs.total}).with(0, outputs.held));
  return column(name, outputs, [=] { return with_bias(bias); });
}

Module Builder::row(const std::string& name, const Features& inputs, LinearForm form) {
  const int axis = form.layout == WeightLayout::out_in ? 1 : 0;
  const Weight with_bias =
      block_weight(name + ".weight", weight_slice(inputs, config().hidden_size, axis), form.layout);
  std::optional<Parameter> bias;
  if (form.bias) bias = load(name + ".bias", Slice({config().hidden_size}), {});
  const RowOptions options{.sequence_axis = sequence_axis()};
  return [=, group = groups_.tensor](const Pass& pass, const Variable& x) {
    const auto layer = RowParallelLinear::from_shards(with_bias(bias), group, options);
    const Slice place = pass.inside_region(inputs);
    pass.record(name + ".input", x, place);
    return pass.record(name + ".output", layer(reshape(x, place.local_shape())));
  };
}

Attention Builder::attention(const std::string& name, std::int64_t layer) const {
  double scale =
      config().scale_attention ? 1 / std::sqrt(static_cast<double>(config().head_dim)) : 1;
  if (config().scale_attention_by_layer) scale /= static_cast<double>(layer + 1);
  return [=, heads = heads_, count = config().heads](const Pass& pass, const Variable& q,
                                                     const Variable& k, const Variable& v) {
    const auto with_past = [&](const char* what, const Variable& fresh) {
      return pass.cache != nullptr ? pass.cache->extend(name + what, fresh) : fresh;
    };
    const Variable keys = heads.for_each_query_head(with_past(".keys", k));
    const Variable values = heads.for_each_query_head(with_past(".values", v));
    const Slice place = Slice({pass.global_batch, count, pass.length(), keys.shape()[1]})
                            .with(0, pass.samples)
                            .with(1, heads.query_heads());
    return goldshard::attention(q, keys, values,
                                {.scale = scale, .dropout = pass.dropout_of(name, place)});
  };
}

Column Builder::head(const std::string& embedding) {
  const Features tokens = vocabulary();
  const Parameter weight =
      config().tie_embeddings
          ? token_table(embedding)
          : split("lm_head.weight", weight_slice(tokens, config().hidden_size, 0));
  return column("lm_head", tokens, [weight] { return Linear(weight); });
}

Variable activate(Activation activation, const Variable& x) {
  if (activation == Activation::gelu_tanh) return gelu_tanh(x);
  if (activation == Activation::gelu_erf) return gelu(x);
  return activation == Activation::silu ? silu(x) : relu(x);
}

Variable split_heads(const Variable& x, std::int64_t head_dim) {
  return reshape(x, {x.shape()[0], x.shape()[1], x.shape()[2] / head_dim, head_dim});
}

}  // namespace goldshard
