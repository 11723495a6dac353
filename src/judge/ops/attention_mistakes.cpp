#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/ops/activations.hpp"
#include "judge/ops/attention.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard {
namespace {

NamedTensors run(const OpCall& call, std::int64_t slip = 0) {
  AttentionCall at(call);
  at.slip = slip;
  return run_attention(call, at, Group());
}

// Calls `visit(of_head, queries, weights, totals)` for each block of each head's queries, in order.
// The weights are exp(score - the row's largest), and a row's total includes its sink's. `of_head`
// gives the head's rows of an input.
template <class Visit>
void for_each_block(const OpCall& call, const AttentionCall& at, Visit visit) {
  const std::int64_t rows = std::max<std::int64_t>((1 << 19) / at.scores[3], 16);
  for (std::int64_t i = 0; i < at.scores[0] * at.scores[1]; ++i) {
    const auto of_head = [&](const char* name) {
      return at.of_head(name, i / at.scores[1], i % at.scores[1]);
    };
    const Tensor sink =
        full({}, call.has("sinks") ? call["sinks"].to_vector()[i % at.scores[1]] : -HUGE_VAL,
             DType::f64);
    for (std::int64_t first = 0; first < at.scores[2]; first += rows) {
      const Range queries{first, std::min(first + rows, at.scores[2])};
      Tensor scores = matmul(slice(of_head("q"), 0, queries), transpose(of_head("k"))) * at.scale();
      if (const auto cap = call.settings.softcap) scores = tanh(scores / *cap) * *cap;
      scores = scores + at.bias(i / at.scores[1], i % at.scores[1], queries);
      const Tensor top = maximum(unsqueeze(max(scores, -1), -1), sink);
      const auto power = [&](const Tensor& x) {
        return select(equal(x, -HUGE_VAL), 0, exp(x - top));
      };
      const Tensor weights = power(scores);
      visit(of_head, queries, weights, maximum(unsqueeze(sum(weights, -1), -1) + power(sink), 1));
    }
  }
}

NamedTensors with_accumulator(const OpCall& call, const NarrowAccumulator& narrow) {
  const AttentionCall at(call);
  std::vector<Tensor> blocks;
  for_each_block(call, at,
                 [&](const auto& of_head, Range, const Tensor& weights, const Tensor& totals) {
                   blocks.push_back(narrow.matmul(cast(weights, narrow.dtype), of_head("v")) /
                                    cast(totals, DType::f32));
                 });
  const Shape shape = with_size(at.scores, 3, call["v"].size(3));
  return {{"out", at.swapped(reshape(concatenate(blocks, 0), shape))}};
}

// Triton's tutorial does this. The lse that forward kept no longer fits the scores, so a row's
// probabilities do not add up to 1.
NamedTensors with_keys_scaled_in_backward(const OpCall& call, DType narrow) {
  const AttentionCall at(call);
  const double factor = at.scale() * std::numbers::log2e;
  std::vector<Tensor> dq;
  std::vector<Tensor> dk;
  std::vector<Tensor> dv;
  for_each_block(
      call, at,
      [&](const auto& of_head, Range queries, const Tensor& weights, const Tensor& totals) {
        const Tensor q = slice(of_head("q"), 0, queries);
        const Tensor dy = slice(of_head(upstream_name), 0, queries);
        const Tensor k = of_head("k");
        const Tensor lost = cast(cast(k * factor, narrow), DType::f64) / factor - k;
        const Tensor right = weights / totals;
        const Tensor p = right * exp(matmul(q, transpose(lost)) * at.scale());
        const Tensor dp = matmul(dy, transpose(of_head("v")));
        const Tensor ds = p * (dp - unsqueeze(sum(right * dp, -1), -1)) * at.scale();
        for (auto* of_keys : {&dk, &dv})
          of_keys->resize(of_keys->size() + (queries.begin == 0 ? 1 : 0), zeros({}, DType::f64));
        dq.push_back(matmul(ds, k + lost));
        dk.back() = dk.back() + matmul(transpose(ds), q);
        dv.back() = dv.back() + matmul(transpose(p), dy);
      });
  const auto joined = [&](const std::vector<Tensor>& parts, const char* name) {
    const Shape own = at.by_head(name).shape();
    const Tensor heads = reshape(concatenate(parts, 0), {own[0], own[1], -1, own[2], own[3]});
    return at.swapped(cast(sum(heads, 2), DType::f32));
  };
  return {{"q.grad", joined(dq, "q")}, {"k.grad", joined(dk, "k")}, {"v.grad", joined(dv, "v")}};
}

// Leaving out key j moves a result by about -p · (v - result). Of the tiles and splits that kernels
// use, this finds the one whose moves are most like the errors in `out`.
Range likely_lost_keys(OpCall call, const Tensor& out) {
  call.inputs["out"] = reshape(out, with_size(call["q"].shape(), 3, call["v"].size(3)));
  const AttentionCall at(call);
  const std::int64_t keys = at.scores[3];
  Tensor along = zeros({}, DType::f64);
  Tensor sizes = along;
  for_each_block(
      call, at,
      [&](const auto& of_head, Range queries, const Tensor& weights, const Tensor& totals) {
        const Tensor p = weights / totals;
        const Tensor v = of_head("v");
        const Tensor y = matmul(p, v);
        const Tensor error = slice(of_head("out"), 0, queries) - y;
        const auto dots = [](const Tensor& a, const Tensor& b) {
          return unsqueeze(sum(a * b, -1), -1);
        };
        along = along + sum(p * (dots(y, error) - matmul(error, transpose(v))), 0);
        sizes = sizes +
                sum(p * p * (transpose(dots(v, v)) - 2 * matmul(y, transpose(v)) + dots(y, y)), 0);
      });
  std::vector<std::int64_t> widths;
  for (std::int64_t width = 1; width < keys; width *= 2) widths.push_back(width);
  for (std::int64_t parts = 2; parts <= std::min<std::int64_t>(keys, 32); ++parts)
    widths.insert(widths.end(), {keys / parts, (keys + parts - 1) / parts});
  const std::vector<double> gains = along.to_vector();
  const std::vector<double> costs = sizes.to_vector();
  Range best{0, 0};
  double highest = 0;
  for (const std::int64_t width : widths) {
    for (std::int64_t first = 0; first < keys; first += width) {
      const Range tile{first, std::min(first + width, keys)};
      const auto total = [&](const std::vector<double>& x) {
        return std::accumulate(x.begin() + tile.begin, x.begin() + tile.end, 0.0);
      };
      if (const double fit = total(gains) / std::sqrt(total(costs)); fit > highest)
        std::tie(highest, best) = std::pair{fit, tile};
    }
  }
  return best;
}

// Query head h takes the kv head h mod KV, which is right if the query heads are in another order.
NamedTensors with_heads_in_turn(OpCall call) {
  const int axis = call.settings.heads_first ? 1 : 2;
  const std::int64_t heads = call["q"].size(axis);
  const std::int64_t kv_heads = call["k"].size(axis);
  const auto reordered = [&](NamedTensors& all, std::int64_t columns) {
    const Tensor order = reshape(transpose(reshape(arange(heads), {-1, columns})), {heads});
    for (const char* name : {"q", "sinks", upstream_name, "out", "q.grad", "sinks.grad"}) {
      if (all.contains(name)) all[name] = take(all[name], all[name].ndim() == 1 ? 0 : axis, order);
    }
  };
  reordered(call.inputs, kv_heads);
  NamedTensors results = run(call);
  reordered(results, heads / kv_heads);
  return results;
}

// The keys to try: those that fit the kernel's result best, and a loop's first and last tiles.
std::vector<Range> keys_to_lose(const OpCall& call, const NamedTensors& kernel, std::int64_t keys) {
  std::vector<Range> all;
  if (kernel.contains("out")) all.push_back(likely_lost_keys(call, kernel.at("out")));
  for (std::int64_t tile = 16; tile <= 128 && tile < keys; tile *= 2)
    all.insert(all.end(), {{0, tile}, {(keys - 1) / tile * tile, keys}});
  return all;
}

// All but the first have factor · sink + shift in the place of a sink.
void add_sink_mistakes(Mistakes& all, double scale) {
  all.push_back({cause::attention_sink, "the sinks are left out", [](OpCall call) {
                   call.inputs.erase("sinks");
                   return run(call);
                 }});
  const auto add = [&](const std::string& claim, double factor, double shift) {
    all.push_back({cause::attention_sink, claim, [=](OpCall call) {
                     call.inputs["sinks"] = call["sinks"] * factor + shift;
                     NamedTensors results = run(call);
                     if (call.has(upstream_name))
                       results["sinks.grad"] = results["sinks.grad"] * factor;
                     return results;
                   }});
  };
  add("the sinks are scaled like the scores", scale, 0);
  add("the kernel takes powers of 2, and does not multiply the sinks by log2(e)", std::numbers::ln2,
      0);
  for (const int splits : {2, 3, 4, 5, 6, 7, 8, 16, 32}) {
    add(text("each sink counts ", splits, " times, as when every split of the keys adds it"), 1,
        std::log(splits));
  }
}

}  // namespace

Mistakes attention_mistakes(const OpCall& call, const NamedTensors& kernel) {
  Mistakes all;
  const auto right = [](const OpCall& c, const Group&) { return run(c); };
  const auto add = [&](const char* cause, const std::string& claim, auto edit) {
    all.push_back(wrong_call(right, cause, claim, edit));
  };
  const OpSettings& settings = call.settings;
  const AttentionCall at(call);
  if (numel(at.scores) == 0 || call["v"].numel() == 0) return all;
  for (const auto& [causality, claim] :
       {std::pair{Causality::none, "attention has no causal mask"},
        {Causality::top_left, "query i sees keys 0 to i"},
        {Causality::bottom_right, "the queries are the last of the positions"}}) {
    if (causality == settings.causality ||
        (causality != Causality::none && settings.causality != Causality::none &&
         at.scores[2] == at.scores[3]))
      continue;
    add(cause::attention_mask, claim, [other = causality](OpCall& c) {
      c.settings.causality = other;
      if (other == Causality::none) c.settings.window.reset();
    });
  }
  if (settings.causality != Causality::none) {
    all.push_back({cause::attention_mask, "a query sees the key after its own",
                   [](const OpCall& c) { return run(c, 1); }});
    all.push_back({cause::attention_mask, "a query does not see its own key",
                   [](const OpCall& c) { return run(c, -1); }});
  }
  if (const auto window = settings.window) {
    add(cause::attention_mask, "attention has no window",
        [](OpCall& c) { c.settings.window.reset(); });
    for (const std::int64_t keys : {*window + 1, *window - 1})
      add(cause::attention_mask, text("the window holds ", keys, " keys, and not ", *window),
          [=](OpCall& c) { c.settings.window = keys; });
  }
  for (const auto& [name, claim] :
       {std::pair{"mask", "the mask is ignored, so queries see any padding"},
        {"cu_seqlens", "cu_seqlens is ignored"},
        {"documents", "queries see the other documents in their row"}}) {
    if (call.has(name))
      add(cause::attention_mask, claim, [name = name](OpCall& c) { c.inputs.erase(name); });
  }
  if (settings.softcap) all.push_back(without_cap(right));
  add(cause::attention_scale, "the scores are not scaled", [](OpCall& c) { c.settings.scale = 1; });
  add(cause::attention_scale, "the scores are scaled twice",
      [scale = at.scale()](OpCall& c) { c.settings.scale = scale * scale; });
  add(cause::attention_scale, "the scores are scaled by the width of all heads",
      [scale = at.scale() / std::sqrt(at.scores[1])](OpCall& c) { c.settings.scale = scale; });
  if (settings.scale) {
    add(cause::attention_scale, "the scores are scaled by the width of a head",
        [](OpCall& c) { c.settings.scale.reset(); });
  }
  if (const std::int64_t width = call["v"].size(3); width != call["q"].size(3)) {
    add(cause::attention_scale, "the scores are scaled by the width of the values",
        [=](OpCall& c) { c.settings.scale = 1 / std::sqrt(width); });
  }
  if (call.has("sinks")) add_sink_mistakes(all, at.scale());
  all.push_back({cause::kv_heads, "query heads take the kv heads in turn, and not in runs",
                 with_heads_in_turn});
  for (const NarrowOperands& narrow : NarrowOperands::likely_for(call.dtype_of("q"))) {
    add(narrow.cause, narrow.claim, [=](OpCall& c) {
      for (auto& [name, x] : c.inputs)
        x = name != "mask" && name != "sinks" && is_float(x.dtype()) ? narrow.apply(x) : x;
    });
  }
  if (const DType narrow = call.dtype_of("q"); size_of(narrow) == 2 && call.has(upstream_name)) {
    all.push_back(
        {cause::narrow_operands,
         text("backward alone multiplies the keys by the scale and log2(e), and rounds them to ",
              narrow),
         [=](const OpCall& c) { return with_keys_scaled_in_backward(c, narrow); }});
  }
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call.dtype_of("q"))) {
    all.push_back({cause::narrow_accumulator, narrow.claim("the weighted values"),
                   [=](const OpCall& c) { return with_accumulator(c, narrow); }});
  }
  for (const Range lost : keys_to_lose(call, kernel, at.scores[3])) {
    add(cause::lost_keys, text("keys ", lost, " are left out"),
        [lost, keys = arange(at.scores[3])](OpCall& c) {
          const Tensor kept = logical_or(less(keys, static_cast<double>(lost.begin)),
                                         greater_equal(keys, static_cast<double>(lost.end)));
          const Tensor mask = c.has("mask") ? c["mask"] : kept;
          c.inputs["mask"] = select(kept, mask, is_float(mask.dtype()) ? -HUGE_VAL : 0);
        });
  }
  return all;
}

}  // namespace goldshard
