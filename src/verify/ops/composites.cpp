// Ops that are the fixed sequences of docs/numerics.md, run by the library's own layers.

#include <functional>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>

#include "core/text.hpp"
#include "optim/update.hpp"
#include "verify/ops/op.hpp"

namespace goldshard {
namespace {

using Variables = std::map<std::string, Variable>;

// Layers take one dtype, so a mix is widened, and its results narrow at the end.
DType working_dtype(const OpCall& call) {
  for (const auto& [name, value] : call.inputs) {
    if (name != upstream_name && is_float(value.dtype()) && value.dtype() != call.dtype) {
      return DType::f32;
    }
  }
  return call.dtype;
}

NamedTensors differentiate(const OpCall& call, DType out_dtype,
                           const std::function<Variable(const Variables&)>& forward) {
  Variables inputs;
  for (const auto& [name, value] : call.inputs) {
    if (name == upstream_name || !is_float(value.dtype())) continue;
    inputs.emplace(name, Variable(cast(value, working_dtype(call))));
  }
  const Variable out = forward(inputs);
  NamedTensors outputs{{"out", cast(out.value(), out_dtype)}};
  if (!call.has(upstream_name)) return outputs;

  const Tensor& upstream = call[upstream_name];
  if (upstream.dtype() != out_dtype) {
    refuse(upstream_name, " is ", upstream.dtype(), ", but must have the dtype of out, ",
           out_dtype);
  }
  backward(out, cast(upstream, out.dtype()));
  for (const auto& [name, input] : inputs) {
    outputs[name + ".grad"] = cast(input.grad(), call[name].dtype());
  }
  return outputs;
}

Variable own_rows(const Variable& x, const Group& world) {
  return scatter_to_region(x, world, 0, Split::balanced);
}

// Ranks share out the rows of x [..., N], and `function` gets theirs as [rows, N].
template <Variable (*function)(const Variables&, const OpSettings&)>
NamedTensors run_by_rows(const OpCall& call, const Group& world) {
  const Shape& shape = call["x"].shape();
  const Shape matrix =
      shape.empty() ? Shape{1, 1} : Shape{numel({shape.begin(), shape.end() - 1}), shape.back()};
  return differentiate(call, call.dtype, [&](const Variables& whole) {
    Variables mine;
    for (const auto& [name, input] : whole) {
      mine.emplace(name, name == "x" ? own_rows(reshape(input, matrix), world)
                                     : copy_to_region(input, world));
    }
    return reshape(gather_from_region(function(mine, call.settings), world, 0), shape);
  });
}

template <Variable (*function)(const Variable&)>
Variable of_x(const Variables& inputs, const OpSettings& /*settings*/) {
  return function(inputs.at("x"));
}

Variable or_constant(const Variables& inputs, const std::string& name, double value) {
  const Variable& x = inputs.at("x");
  if (x.shape()[1] == 0) refuse("x has an empty last axis, which cannot be normalized");
  return inputs.contains(name) ? inputs.at(name) : constant(full({x.shape()[1]}, value, x.dtype()));
}

Variable apply_layer_norm(const Variables& inputs, const OpSettings& settings) {
  return layer_norm(inputs.at("x"), or_constant(inputs, "weight", 1),
                    or_constant(inputs, "bias", 0), settings.eps.value_or(layer_norm_eps));
}

Variable apply_rms_norm(const Variables& inputs, const OpSettings& settings) {
  return rms_norm(inputs.at("x"), or_constant(inputs, "weight", 1),
                  settings.eps.value_or(rms_norm_eps));
}

NamedTensors run_rotary(const OpCall& call, const Group& world) {
  const Tensor frequencies = rotary_frequencies(call["x"].size(3), call.settings.theta);
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Variable x = own_rows(inputs.at("x"), world);
    return gather_from_region(rotary(x, frequencies, {call.settings.position}), world, 0);
  });
}

NamedTensors run_attention(const OpCall& call, const Group& world) {
  const AttentionOptions options{.scale = call.settings.scale, .causal = call.settings.causal};
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Variable q = own_rows(inputs.at("q"), world);
    const Variable k = own_rows(inputs.at("k"), world);
    const Variable v = own_rows(inputs.at("v"), world);
    return gather_from_region(attention(q, k, v, options), world, 0);
  });
}

NamedTensors run_cross_entropy(const OpCall& call, const Group& world) {
  return differentiate(call, DType::f32, [&](const Variables& inputs) {
    const Variable logits = scatter_to_region(inputs.at("logits"), world, -1, Split::balanced);
    return vocab_parallel_cross_entropy(logits, call["labels"], world,
                                        {.label_smoothing = call.settings.label_smoothing});
  });
}

// Ranks share out the elements, as under ZeRO.
NamedTensors run_adamw(const OpCall& call, const Group& world) {
  const Shape& shape = call["weight"].shape();
  const auto mine = [&](const std::string& name) {
    const Tensor whole = call.has(name) ? cast(call[name], DType::f32) : zeros(shape);
    return own_share(reshape(whole, {whole.numel()}), 0, world);
  };
  ParameterState state{
      .step = call.settings.step - 1,
      .tensors = {{"exp_avg", mine("exp_avg")}, {"exp_avg_sq", mine("exp_avg_sq")}}};
  const Tensor weight = update(call.settings.adamw_rule(), mine("weight"), mine("grad"), 1, state);

  NamedTensors outputs = state.tensors;
  outputs["out"] = cast(weight, call.dtype);
  for (auto& [name, value] : outputs) value = reshape(gather_tensor(value, world, 0), shape);
  return outputs;
}

OpInput optional(std::string name, std::string shape) {
  return {std::move(name), std::move(shape), OpInput::Kind::real, true};
}

template <Variable (*function)(const Variable&)>
Op unary(std::string name, std::string summary, const std::string& shape = "...") {
  return {std::move(name),
          std::move(summary),
          {{"x", shape}, optional(upstream_name, shape)},
          {"--out-dtype"},
          run_by_rows<of_x<function>>};
}

}  // namespace

std::vector<Op> composite_ops() {
  return {
      unary<relu>("relu", "max(x, 0)"),
      unary<sigmoid>("sigmoid", "1 / (1 + exp(-x))"),
      unary<silu>("silu", "x sigmoid(x)"),
      unary<gelu>("gelu", "With erf"),
      unary<gelu_tanh>("gelu_tanh", "GPT-2's approximation"),
      unary<softmax>("softmax", "Over the last axis", "..., N"),
      {"layer_norm",
       "Over the last axis",
       {{"x", "..., N"},
        optional("weight", "N"),
        optional("bias", "N"),
        optional(upstream_name, "..., N")},
       {"--eps", "--out-dtype"},
       run_by_rows<apply_layer_norm>},
      {"rms_norm",
       "Over the last axis",
       {{"x", "..., N"}, optional("weight", "N"), optional(upstream_name, "..., N")},
       {"--eps", "--out-dtype"},
       run_by_rows<apply_rms_norm>},
      {"rotary",
       "Turns the pairs (i, i + D/2)",
       {{"x", "B, T, H, D"}, optional(upstream_name, "B, T, H, D")},
       {"--theta", "--position", "--out-dtype"},
       run_rotary},
      {"attention",
       "Causal by default; KV divides H",
       {{"q", "B, T, H, D"},
        {"k", "B, S, KV, D"},
        {"v", "B, S, KV, D"},
        optional(upstream_name, "B, T, H, D")},
       {"--scale", "--mask", "--out-dtype"},
       run_attention},
      {"cross_entropy",
       "Each token's loss, in f32; ranks split V",
       {{"logits", "..., V"},
        {"labels", "...", OpInput::Kind::integer},
        optional(upstream_name, "...")},
       {"--label-smoothing"},
       run_cross_entropy},
      {"adamw",
       "One update; also gives the new exp_avg and exp_avg_sq",
       {{"weight", "..."},
        {"grad", "..."},
        optional("exp_avg", "..."),
        optional("exp_avg_sq", "...")},
       {"--step", "--lr", "--betas", "--eps", "--weight-decay", "--out-dtype"},
       run_adamw},
  };
}

}  // namespace goldshard
