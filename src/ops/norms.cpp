// Layer norm and RMS norm.

#include <goldshard/nn/functions.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "ops/layers.hpp"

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

Bounded sum_of_rows(const Bounded& x) {
  const Shape& shape = x.value.shape();
  return sum(reshape(x, {numel(without_axis(shape, -1)), shape.back()}), 0);
}

enum class Centering { none, mean };

Results normalization(const OpCall& call, Centering centering, double default_eps) {
  const double eps = call.settings.eps.value_or(default_eps);
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const auto center = [&](const Bounded& x) {
    return centering == Centering::mean ? row_mean(x) : Bounded(0.0);
  };
  const Bounded x(call["x"]);
  const Bounded w = call.has("weight") ? Bounded(call["weight"]) : 1.0;
  const Bounded mean = center(x);
  const Bounded centered = x - mean;
  const Bounded r = inverse_root(row_mean(centered * centered) + eps, eps);
  Bounded out = keep(centered * r) * w;
  if (call.has("bias")) out = keep(out) + Bounded(call["bias"]);
  if (!call.has(upstream_name)) return {{"out", out}};

  const Bounded dy(call[upstream_name]);
  const Bounded h = keep((x - keep(mean)) * keep(r));
  const Bounded g = keep(dy * w);
  return {{"out", out},
          {"x.grad", keep(r) * (g - center(g) - h * row_mean(g * h))},
          {"weight.grad", sum_of_rows(keep(dy * h))},
          {"bias.grad", sum_of_rows(dy)}};
}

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
       [](const OpCall& call) { return normalization(call, Centering::mean, layer_norm_eps); }},
      {"rms_norm",
       "Over the last axis",
       {{"x", "..., N"}, optional_input("weight", "N"), optional_input(upstream_name, "..., N")},
       {"--eps", "--out-dtype"},
       run_rms_norm,
       [](const OpCall& call) { return normalization(call, Centering::none, rms_norm_eps); }},
  };
}

}  // namespace goldshard
