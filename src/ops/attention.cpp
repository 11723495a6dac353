// Rotary embeddings and attention. Ranks share out the samples.

#include <cmath>

#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "ops/layers.hpp"

namespace goldshard {
namespace {

NamedTensors run_rotary(const OpCall& call, const Group& world) {
  const Tensor frequencies = rotary_frequencies(call["x"].size(3), call.settings.theta);
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Variable x = own_rows(inputs.at("x"), world);
    return gather_from_region(rotary(x, frequencies, {call.settings.position}), world, 0);
  });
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

NamedTensors run_attention(const OpCall& call, const Group& world) {
  const AttentionOptions options{.scale = call.settings.scale, .causal = call.settings.causal};
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Variable q = own_rows(inputs.at("q"), world);
    const Variable k = own_rows(inputs.at("k"), world);
    const Variable v = own_rows(inputs.at("v"), world);
    return gather_from_region(attention(q, k, v, options), world, 0);
  });
}

// Inside, tensors are [B, H, T or S, D].
Results attention_formula(const OpCall& call) {
  const auto keep = [&](const Bounded& x) { return stored(x, call["q"].dtype()); };
  const Shape& shape = call["k"].shape();
  const std::int64_t queries = call["q"].size(1);
  const std::int64_t heads = call["q"].size(2);
  if (call["q"].numel() == 0) return {};
  const Tensor owners =
      arange(heads) / static_cast<double>(heads / shape[2]);  // NOLINT(*-division)
  const Bounded q = transpose(Bounded(call["q"]), 1, 2);
  const Bounded k = transpose(Bounded(take(call["k"], 2, owners)), 1, 2);
  const Bounded v = transpose(Bounded(take(call["v"], 2, owners)), 1, 2);
  const double scale = call.settings.scale.value_or(1 / std::sqrt(static_cast<double>(shape[3])));
  const Tensor visible =
      call.settings.causal
          ? less_equal(arange(shape[1]), unsqueeze(arange({shape[1] - queries, shape[1]}), 1))
          : ones({queries, shape[1]}, DType::boolean);
  const Bounded products = matmul(q, transpose(k));
  const Bounded scores = keep(keep(products) * scale);
  Bounded p = keep(softmax(select(visible, scores, -HUGE_VAL)));
  const Bounded out = matmul(p, v);
  if (!call.has(upstream_name)) return {{"out", transpose(out, 1, 2)}};

  // Fused kernels compute the scores again, but divide by the forward pass's sum.
  const Bounded again = products * scale;
  p = p * exp(again - again);  // NOLINT(misc-redundant-expression)
  const Bounded dy = transpose(Bounded(call[upstream_name]), 1, 2);
  const Bounded dp = keep(matmul(dy, transpose(v)));
  const Bounded weighted = keep(p * dp);
  // Fused kernels get the sum of p · dp from the stored result, as the sum of dy · out.
  const Bounded eager = row_sum(weighted);
  const Bounded shift{eager.value, maximum(eager.error, row_sum(dy * keep(out)).error)};
  const Bounded ds = keep(keep(weighted - p * shift) * scale);
  const auto by_owner = [&](const Bounded& x) {
    const Shape grouped{shape[0], shape[1], shape[2], heads / shape[2], shape[3]};
    return sum(reshape(transpose(keep(x), 1, 2), grouped), 3);
  };
  return {{"out", transpose(out, 1, 2)},
          {"q.grad", transpose(matmul(ds, k), 1, 2)},
          {"k.grad", by_owner(matmul(transpose(ds), q))},
          {"v.grad", by_owner(matmul(transpose(p), dy))}};
}

}  // namespace

std::vector<Op> attention_ops() {
  return {
      {"rotary",
       "Turns the pairs (i, i + D/2)",
       {{"x", "B, T, H, D"}, optional_input(upstream_name, "B, T, H, D")},
       {"--theta", "--position", "--out-dtype"},
       run_rotary,
       rotary_formula},
      {"attention",
       "Causal by default; KV divides H",
       {{"q", "B, T, H, D"},
        {"k", "B, S, KV, D"},
        {"v", "B, S, KV, D"},
        optional_input(upstream_name, "B, T, H, D")},
       {"--scale", "--mask", "--out-dtype"},
       run_attention,
       attention_formula},
  };
}

}  // namespace goldshard
