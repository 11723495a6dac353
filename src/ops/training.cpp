// The loss and the update.

#include <cmath>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "ops/layers.hpp"
#include "optim/update.hpp"

namespace goldshard {
namespace {

NamedTensors run_cross_entropy(const OpCall& call, const Group& world) {
  return differentiate(call, DType::f32, [&](const Variables& inputs) {
    const Variable logits = scatter_to_region(inputs.at("logits"), world, -1, Split::balanced);
    return vocab_parallel_cross_entropy(logits, call["labels"], world,
                                        {.label_smoothing = call.settings.label_smoothing});
  });
}

Results cross_entropy_formula(const OpCall& call) {
  const std::int64_t classes = call["logits"].size(-1);
  const double smoothing = call.settings.label_smoothing;
  const Tensor labels = unsqueeze(cast(call["labels"], DType::i64), -1);
  const Tensor valid = greater_equal(labels, 0);
  const Tensor is_label = equal(arange(classes), labels);
  const Bounded x(call["logits"]);
  // Kernels often subtract the logit from the whole log-sum-exp, its shift included.
  const Bounded surprise =
      Bounded(unsqueeze(max(x.value, -1), -1)) + log(row_sum(exp(shifted(x)))) - x;
  const Bounded at_label = select(is_label, surprise, 0.0).viewed([](const Tensor& t) {
    return unsqueeze(sum(t, -1), -1);
  });
  const Bounded loss =
      smoothing == 0 ? at_label : (1 - smoothing) * at_label + smoothing * row_mean(surprise);
  if (!call.has(upstream_name)) return {{"out", select(valid, loss, 0.0)}};

  const double spread = smoothing / static_cast<double>(classes);
  const Bounded target = select(is_label, Bounded(1 - smoothing + spread), spread);
  const Bounded dy(unsqueeze(call[upstream_name], -1));
  // The backward of an unfused log-softmax adds up the targets, though they come to 1.
  const Bounded p = smoothing == 0 ? exp(-surprise) : exp(-surprise) * row_sum(target);
  return {{"out", select(valid, loss, 0.0)},
          {"logits.grad", select(valid, (p - target) * dy, 0.0)}};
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

// Kernels may take 1 - β and its powers in f32, which loses digits.
Results adamw_formula(const OpCall& call) {
  const AdamW rule = call.settings.adamw_rule();
  const auto moment = [&](const char* name) { return call.has(name) ? Bounded(call[name]) : 0.0; };
  const auto correction = [step = static_cast<double>(call.settings.step)](double beta) {
    const Tensor power = full({}, std::pow(beta, step), DType::f64);
    return 1 - Bounded(power, power * ((step + 1) * 0x1p-24));
  };
  const Bounded g(call["grad"]);
  const Bounded m = rule.beta1 * moment("exp_avg") + (1 - Bounded(rule.beta1)) * g;
  const Bounded v = rule.beta2 * moment("exp_avg_sq") + (1 - Bounded(rule.beta2)) * g * g;
  const Bounded direction =
      m / correction(rule.beta1) / (sqrt(v / correction(rule.beta2)) + rule.eps);
  const Bounded decayed = Bounded(call["weight"]) * (1 - rule.lr * rule.weight_decay);
  return {{"out", stored(decayed, call.dtype) - rule.lr * direction},
          {"exp_avg", m},
          {"exp_avg_sq", v}};
}

}  // namespace

std::vector<Op> training_ops() {
  return {
      {"cross_entropy",
       "Each token's loss, in f32; ranks split V",
       {{"logits", "..., V"},
        {"labels", "...", OpInput::Kind::integer},
        optional_input(upstream_name, "...")},
       {"--label-smoothing"},
       run_cross_entropy,
       cross_entropy_formula},
      {"adamw",
       "One update; also gives the new exp_avg and exp_avg_sq",
       {{"weight", "..."},
        {"grad", "..."},
        optional_input("exp_avg", "..."),
        optional_input("exp_avg_sq", "...")},
       {"--step", "--lr", "--betas", "--eps", "--weight-decay", "--out-dtype"},
       run_adamw,
       adamw_formula,
       280},
  };
}

}  // namespace goldshard
