// Layer norm and RMS norm.

#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/indexing.hpp"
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

// Any step may be stored.
Results normalization(const OpCall& call, Centering centering, double default_eps) {
  const double eps = call.settings.eps.value_or(default_eps);
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const auto keep_if = [&](bool is_step, const Bounded& x) { return is_step ? keep(x) : x; };
  const bool centers = centering == Centering::mean;
  const Bounded x(call["x"]);
  const Bounded w = call.has("weight") ? Bounded(call["weight"]) : 1.0;
  const Bounded mean = centers ? keep(row_mean(x)) : 0.0;
  // The deviations add up to 0, so the mean's error enters the variance only as its own square.
  const Bounded deviations = centers ? keep(x - exactly(mean)) : x;
  const Bounded variance = keep(row_mean(keep(square(deviations))) + square(error_of(mean)));
  const Bounded r = keep(inverse_root(keep(variance + eps), eps));
  const Bounded h = with_errors(deviations, mean) * r;
  Bounded out = keep_if(call.has("weight"), h) * w;
  if (call.has("bias")) out = keep(out) + Bounded(call["bias"]);
  if (!call.has(upstream_name)) return {{"out", out}};

  const Bounded dy(call[upstream_name]);
  const Bounded kept = keep(h);
  const Bounded g = keep(dy * w);
  // Autograd takes the way through r apart from the direct one, and stores each of its steps.
  const Bounded along = keep(keep(keep(row_mean(keep(g * kept))) * (r / exactly(r))));
  const Bounded direct = centers ? keep(g - keep(row_mean(g))) : g;
  const Bounded dx = with_errors(r * keep(direct - keep(kept * along)), keep(exactly(r * g)));
  Results results{{"out", out}, {"x.grad", dx}};
  if (call.has("weight")) results.emplace("weight.grad", keep(dy * kept));
  if (call.has("bias")) results.emplace("bias.grad", dy);
  return results;
}

template <NamedTensors (*run)(const OpCall&, const Group&)>
OpMistakes norm_mistakes(const OpCall& call, const NamedTensors&) {
  OpMistakes all{{cause::epsilon, "the epsilon is {}",
                  [](const OpCall& other) { return run(other, Group()); }}};
  const auto changed = [&](const char* cause, const char* claim, const char* name, double factor,
                           double added) {
    if (!call.has(name)) return;
    all.push_back({cause, claim, [=](OpCall other) {
                     other.inputs[name] = other[name] * factor + added;
                     return run(other, Group());
                   }});
  };
  changed(cause::missing_bias, "the bias is left out", "bias", 0, 0);
  changed(cause::missing_offset, "the gain is 1 + weight, as in Gemma", "weight", 1, 1);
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
