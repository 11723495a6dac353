// One update of AdamW.

#include <cmath>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "judge/ops/op.hpp"

namespace goldshard {
namespace {

// Ranks share out the elements, as under ZeRO.
NamedTensors run_adamw(const OpCall& call, const Group& world) {
  const Shape& shape = call["weight"].shape();
  const auto mine = [&](const std::string& name) {
    const Tensor whole = call.has(name) ? cast(call[name], DType::f32) : zeros(shape);
    return own_share(reshape(whole, {whole.numel()}), 0, world);
  };
  Update update{.weight = mine("weight"),
                .unclipped_gradient = mine("grad"),
                .step = call.settings.step,
                .state = {{"exp_avg", mine("exp_avg")}, {"exp_avg_sq", mine("exp_avg_sq")}}};
  const Tensor weight = call.settings.adamw_rule().update(update);

  NamedTensors outputs = update.state;
  outputs["out"] = cast(weight, call.dtype);
  for (auto& [name, value] : outputs) value = reshape(gather_tensor(value, world, 0), shape);
  return outputs;
}

// Kernels may take 1 - β and its powers in f32, which loses digits.
Results adamw_formula(const OpCall& call) {
  const AdamW rule = call.settings.adamw_rule();
  const auto input = [&](const char* name) { return call.has(name) ? call.operand(name) : 0.0; };
  const auto correction = [step = static_cast<double>(call.settings.step)](double beta) {
    const double power = std::pow(beta, step);
    const double off = power * (step + 1) * 0x1p-24;
    return 1 - Bounded({}, [=](std::int64_t) {
             return bounds::Number{power, off, off * off, 0, off * off};
           });
  };
  const Bounded g = input("grad");
  Bounded m = input("exp_avg") * rule.beta1 + g * (1 - Bounded(rule.beta1));
  // As m + (1 - β)(g - m), it rounds at the size of the old moment, which a small β hides.
  if (rule.beta1 < 0.75 && call.has("grad")) m = with_errors(m, exactly(input("exp_avg")) * 1.0);
  const Bounded v = input("exp_avg_sq") * rule.beta2 + square(g) * (1 - Bounded(rule.beta2));
  Results results{{"exp_avg", m}, {"exp_avg_sq", v}};
  if (!call.wants("out")) return results;
  const Bounded direction =
      m / correction(rule.beta1) / (sqrt(v / correction(rule.beta2)) + rule.eps);
  const Bounded decayed = input("weight") * (1 - rule.lr * rule.weight_decay);
  results.emplace("out", stored(decayed, call.dtype) - direction * rule.lr);
  return results;
}

Mistakes adamw_mistakes(const OpCall& call, const NamedTensors&) {
  Mistakes all;
  const auto add = [&](const char* cause, const std::string& claim, auto edit) {
    all.push_back(wrong_call(run_adamw, cause, claim, [=](OpCall& c) { edit(c.settings); }));
  };
  add(cause::not_updated, "the weight is not updated", [](OpSettings& s) { s.adamw.lr = 0; });
  add(cause::weight_decay, "there is no weight decay",
      [](OpSettings& s) { s.adamw.weight_decay = 0; });
  add(cause::step_count, "Adam's step count is one ahead", [](OpSettings& s) { ++s.step; });
  add(cause::step_count, "Adam has no bias correction", [](OpSettings& s) { s.step = 1 << 30; });
  if (call.settings.step > 1) {
    add(cause::step_count, "Adam's step count starts again at 1",
        [](OpSettings& s) { s.step = 1; });
    add(cause::step_count, "Adam's step count is one behind", [](OpSettings& s) { --s.step; });
  }
  add(cause::epsilon, text("Adam's epsilon is {}, and not ", brief(call.settings.adamw_rule().eps)),
      [](OpSettings&) {});
  return all;
}

}  // namespace

Op adamw_op() {
  return {"adamw",
          "One update; also gives the new exp_avg and exp_avg_sq",
          {{"weight", "..."},
           {"grad", "..."},
           optional_input("exp_avg", "..."),
           optional_input("exp_avg_sq", "...")},
          {"--step", "--lr", "--betas", "--eps", "--weight-decay", "--out-dtype"},
          run_adamw,
          adamw_formula,
          adamw_mistakes};
}

}  // namespace goldshard
