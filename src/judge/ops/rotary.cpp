// Rotary embeddings. Ranks share out the samples.

#include <cmath>

#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "judge/ops/layers.hpp"

namespace goldshard {
namespace {

Tensor frequencies_of(const OpCall& call) {
  return rotary_frequencies(call["x"].size(3), call.settings.theta);
}

NamedTensors run_at(const Tensor& frequencies, const OpCall& call, const Group& world) {
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Variable x = own_rows(inputs.at("x"), world);
    return gather_from_region(rotary(x, frequencies, {call.settings.position}), world, 0);
  });
}

NamedTensors run_rotary(const OpCall& call, const Group& world) {
  return run_at(frequencies_of(call), call, world);
}

Results rotary_formula(const OpCall& call) {
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const std::int64_t length = call["x"].size(1);
  const std::int64_t half = call["x"].size(3) / 2;
  const Bounded pairs(concatenate({arange(half), arange(half)}, 0));
  const Bounded frequencies =
      exp(-(pairs / static_cast<double>(half)) * std::log(call.settings.theta));
  const Range positions{call.settings.position, call.settings.position + length};
  const Bounded angles = reshape(Bounded(arange(positions)), {length, 1, 1}) * frequencies;
  const Bounded cosines = keep(cos(angles));
  const Bounded sines = keep(sin(angles));
  const auto turn = [&](const Tensor& x, const Bounded& sine) {
    const std::vector<Tensor> halves = split(x, 3, {half, half});
    return keep(Bounded(x) * cosines) +
           keep(Bounded(concatenate({-halves[1], halves[0]}, 3)) * sine);
  };
  if (!call.has(upstream_name)) return {{"out", turn(call["x"], sines)}};
  return {{"out", turn(call["x"], sines)}, {"x.grad", turn(call[upstream_name], -sines)}};
}

// From neighbouring pairs to pairs half a head apart, or back.
Tensor regrouped(const Tensor& x, bool back) {
  const std::int64_t half = x.size(3) / 2;
  const Shape pairs{x.size(0), x.size(1), x.size(2), back ? 2 : half, back ? half : 2};
  return reshape(transpose(reshape(x, pairs)), x.shape());
}

OpMistakes rotary_mistakes(const OpCall&, const NamedTensors&) {
  OpMistakes all{{cause::rotary_pairs, "neighbouring features turn, and not i with i + D/2",
                  [](const OpCall& given) {
                    OpCall call = given;
                    for (auto& [name, x] : call.inputs) x = regrouped(x, false);
                    NamedTensors results = run_rotary(call, Group());
                    for (auto& [name, y] : results) y = regrouped(y, true);
                    return results;
                  }}};
  for (const DType dtype : {DType::bf16, DType::f16}) {
    all.push_back({cause::rotary_precision, text("the frequencies are rounded to ", dtype),
                   [=](const OpCall& call) {
                     return run_at(cast(frequencies_of(call), dtype), call, Group());
                   }});
  }
  return all;
}

}  // namespace

std::vector<Op> rotary_ops() {
  return {{"rotary",
           "Turns the pairs (i, i + D/2)",
           {{"x", "B, T, H, D"}, optional_input(upstream_name, "B, T, H, D")},
           {"--theta", "--position", "--out-dtype"},
           run_rotary,
           rotary_formula,
           rotary_mistakes,
           "smaller positions"}};
}

}  // namespace goldshard
