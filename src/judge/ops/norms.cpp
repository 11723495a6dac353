// Layer norm and RMS norm: y = h · weight + bias, with h = (x - mean) · r, where r is 1 over the
// root of the variance plus epsilon. RMS norm has neither the mean nor the bias.

#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"
#include "judge/ops/layers.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard {
namespace {

Variable or_constant(const Variables& inputs, const std::string& name, double value) {
  const Variable& x = inputs.at("x");
  if (x.shape()[1] == 0) refuse("x has an empty last axis, which cannot be normalized");
  return inputs.contains(name) ? inputs.at(name) : constant(full({x.shape()[1]}, value, x.dtype()));
}

NamedTensors run_layer_norm(const OpCall& call, const Group& world) {
  return run_by_rows(call, world, [&](const Variables& mine) {
    return layer_norm(mine.at("x"), or_constant(mine, "weight", 1), or_constant(mine, "bias", 0),
                      call.settings.eps.value_or(layer_norm_eps));
  });
}

NamedTensors run_rms_norm(const OpCall& call, const Group& world) {
  return run_by_rows(call, world, [&](const Variables& mine) {
    return rms_norm(mine.at("x"), or_constant(mine, "weight", 1),
                    call.settings.eps.value_or(rms_norm_eps));
  });
}

enum class Centering { none, mean };

// Each `keep` is a place where an unfused kernel stores a value.
Results normalization(const OpCall& call, Centering centering, double default_eps) {
  const double eps = call.settings.eps.value_or(default_eps);
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const bool centers = centering == Centering::mean;
  const Bounded x = call.operand("x");
  const Bounded weight = call.has("weight") ? call.operand("weight") : 1.0;

  // 1. The statistics. The deviations add up to 0, so the mean's error enters the variance only as
  //    its own square.
  const Bounded mean = centers ? keep(row_mean(x)) : 0.0;
  const Bounded deviations = centers ? keep(x - exactly(mean)) : x;
  const Bounded variance = keep(row_mean(keep(square(deviations))) + square(error_of(mean)));
  const Bounded r = keep(inverse_root(keep(variance + eps), eps));

  // 2. The result. In h, the mean's error counts in full.
  const Bounded unstored_h = (centers ? with_errors(deviations, mean) : deviations) * r;
  const Bounded h = keep(unstored_h);
  Results results;
  if (call.wants("out")) {
    const Bounded scaled = (call.has("weight") ? h : unstored_h) * weight;
    results.emplace("out", call.has("bias") ? keep(scaled) + call.operand("bias") : scaled);
  }
  if (!call.has(upstream_name)) return results;

  // 3. With g = dy · weight, dx = r · (g - mean(g) - h · mean(g · h)). The last term is what
  //    reaches x through r. Autograd finds it apart from the others, in steps that meet r's error
  //    once more, and stores r · g before it adds them.
  const Bounded dy = call.operand(upstream_name);
  const Bounded g = keep(dy * weight);
  const Bounded direct = centers ? keep(g - keep(row_mean(g))) : g;
  const Bounded mean_gh = keep(keep(keep(row_mean(keep(g * h))) * (r / exactly(r))));
  const Bounded dx = r * keep(direct - keep(h * mean_gh));
  results.emplace("x.grad", with_errors(dx, keep(Bounded(r.value() * g.value()))));

  // 4. Each row's terms of the parameters' gradients.
  if (call.has("weight")) results.emplace("weight.grad", keep(dy * h));
  if (call.has("bias")) results.emplace("bias.grad", dy);
  return results;
}

template <NamedTensors (*run)(const OpCall&, const Group&)>
Mistakes norm_mistakes(const OpCall& call, const NamedTensors&) {
  const double eps =
      call.settings.eps.value_or(run == run_rms_norm ? rms_norm_eps : layer_norm_eps);
  const bool is_one_row = call["x"].numel() == call["x"].size(-1);
  Mistakes all{wrong_call(run, cause::epsilon,
                          text("the norm's epsilon is {}, and not ", brief(eps),
                               is_one_row ? ", or its variance is off by as much" : ""),
                          [](OpCall&) {})};
  const auto changed = [&](const char* cause, const char* claim, const char* name, double factor,
                           double added) {
    if (!call.has(name)) return;
    all.push_back(wrong_call(run, cause, claim,
                             [=](OpCall& c) { c.inputs[name] = c[name] * factor + added; }));
  };
  changed(cause::missing_bias, "the norm's bias is left out", "bias", 0, 0);
  changed(cause::missing_offset, "the norm's gain is 1 + weight, as in Gemma", "weight", 1, 1);
  changed(cause::missing_offset, "the norm's gain lacks the 1 of 1 + weight", "weight", 1, -1);
  if (!call.has(upstream_name)) return all;
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call.dtype)) {
    all.push_back({cause::narrow_accumulator, narrow.claim("the rows"), [=](OpCall plain) {
                     std::erase_if(plain.inputs, [](const auto& input) {
                       return input.first == "weight" || input.first == "bias";
                     });
                     const Tensor& dy = plain[upstream_name];
                     return NamedTensors{
                         {"weight.grad", narrow.sum_of_rows(dy * run(plain, Group()).at("out"))},
                         {"bias.grad", narrow.sum_of_rows(dy)}};
                   }});
  }
  return all;
}

constexpr const char* advice = "rows whose mean is not far above their deviation";

}  // namespace

std::vector<Op> norm_ops() {
  return {
      {"layer_norm",
       "Over the last axis",
       {{"x", "..., N"},
        optional_input("weight", "N"),
        optional_input("bias", "N"),
        optional_input(upstream_name, "..., N")},
       {"--eps", "--out-dtype"},
       run_layer_norm,
       [](const OpCall& call) { return normalization(call, Centering::mean, layer_norm_eps); },
       norm_mistakes<run_layer_norm>,
       advice},
      {"rms_norm",
       "Over the last axis",
       {{"x", "..., N"}, optional_input("weight", "N"), optional_input(upstream_name, "..., N")},
       {"--eps", "--out-dtype"},
       run_rms_norm,
       [](const OpCall& call) { return normalization(call, Centering::none, rms_norm_eps); },
       norm_mistakes<run_rms_norm>},
  };
}

}  // namespace goldshard
