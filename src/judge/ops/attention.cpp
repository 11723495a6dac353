#include "judge/ops/attention.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/ops/layers.hpp"

namespace goldshard {
namespace {

void check_documents(const Tensor& starts, const Shape& scores) {
  if (scores[0] != 1 || scores[2] != scores[3]) {
    refuse("attention: cu_seqlens needs one sample, with as many queries as keys; the scores are ",
           scores);
  }
  const auto all = starts.to_vector<std::int64_t>();
  if (all.empty() || all.front() != 0 || all.back() != scores[2] ||
      !std::is_sorted(all.begin(), all.end())) {
    refuse("attention: cu_seqlens must rise from 0 to the ", scores[2], " tokens");
  }
}

}  // namespace

AttentionCall::AttentionCall(const OpCall& call) : call_(call) {
  const Shape keys = by_head("k").shape();
  scores = with_size(by_head("q").shape(), 3, keys[2]);
  if (keys[1] != scores[1] && (keys[1] == 0 || scores[1] % keys[1] != 0))
    refuse("attention: the ", keys[1], " kv heads do not divide the ", scores[1], " query heads");
  if (call.settings.window && call.settings.causality == Causality::none)
    refuse("attention: --window counts back from a query's position, which --mask none lacks");
  if (call.has("cu_seqlens")) check_documents(call["cu_seqlens"], scores);
  if (!call.has("mask")) return;
  const Tensor& mask = call["mask"];
  if (is_integer(mask.dtype()))
    refuse("attention: mask is ", describe(mask),
           "; make it bool, where true attends, or floats to add to the scores");
  if (broadcast_shapes("attention: mask", mask.shape(), scores) != scores)
    refuse("attention: mask ", mask.shape(), " does not broadcast to the scores, ", scores);
}

Tensor AttentionCall::swapped(const Tensor& x) const {
  return call_.settings.heads_first ? x : transpose(x, 1, 2);
}

Tensor AttentionCall::by_head(const std::string& name) const {
  return swapped(call_[name]);
}

Tensor AttentionCall::of_head(const std::string& name, std::int64_t sample,
                              std::int64_t head) const {
  const Tensor all = by_head(name);
  const std::int64_t own = head * all.size(1) / scores[1];
  const Tensor rows = slice(slice(all, 0, {sample, sample + 1}), 1, {own, own + 1});
  return cast(reshape(rows, {all.size(2), all.size(3)}), DType::f64);
}

Tensor AttentionCall::visible(Range queries) const {
  const OpSettings& settings = call_.settings;
  const std::int64_t first = settings.causality == Causality::top_left ? 0 : scores[3] - scores[2];
  const Tensor keys = arange(scores[3]);
  const Tensor own = unsqueeze(arange({first + queries.begin, first + queries.end}), 1);
  Tensor seen = settings.causality == Causality::none
                    ? ones({queries.size(), scores[3]}, DType::boolean)
                    : less_equal(keys - static_cast<double>(slip), own);
  if (settings.window)
    seen = logical_and(seen, less(own - static_cast<double>(*settings.window), keys));
  if (!call_.has("cu_seqlens")) return seen;
  const Tensor starts = unsqueeze(cast(call_["cu_seqlens"], DType::i64), 1);
  const Tensor documents = sum(cast(less_equal(starts, keys), DType::i64), 0);
  return logical_and(seen, equal(unsqueeze(slice(documents, 0, queries), 1), documents));
}

Tensor AttentionCall::bias(std::int64_t sample, std::int64_t head, Range queries) const {
  Tensor added = zeros({}, DType::f64);
  if (call_.has("mask")) {
    const Slice part = Slice(scores)
                           .with(0, Range{sample, sample + 1})
                           .with(1, Range{head, head + 1})
                           .with(2, queries);
    const Tensor mask =
        reshape(slice(broadcast_to(call_["mask"], scores), part), {queries.size(), scores[3]});
    added = is_float(mask.dtype()) ? cast(mask, DType::f64) : select(mask, added, -HUGE_VAL);
  }
  return select(visible(queries), added, -HUGE_VAL);
}

double AttentionCall::scale() const {
  return call_.settings.scale.value_or(1 / std::sqrt(static_cast<double>(call_["q"].size(3))));
}

// Ranks share out the samples.
NamedTensors run_attention(const OpCall& call, const AttentionCall& at, const Group& world) {
  AttentionOptions options{.scale = call.settings.scale,
                           .causal = false,
                           .softcap = call.settings.softcap,
                           .mask = at.visible({0, at.scores[2]})};
  if (call.has("mask")) {
    const Tensor mask = own_share(broadcast_to(call["mask"], at.scores), 0, world);
    if (is_float(mask.dtype())) options.bias = mask;
    if (!is_float(mask.dtype())) options.mask = logical_and(*options.mask, mask);
  }
  const auto transposed = [&](const Variable& x) {
    return call.settings.heads_first ? transpose(x, 1, 2) : x;
  };
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    std::vector<Variable> qkv;
    for (const char* name : {"q", "k", "v"})
      qkv.push_back(transposed(own_rows(inputs.at(name), world)));
    return gather_from_region(transposed(attention(qkv[0], qkv[1], qkv[2], options)), world, 0);
  });
}

std::vector<Op> attention_ops() {
  return {{"attention",
           "Causal by default; KV divides H",
           {{"q", "B, T, H, D"},
            {"k", "B, S, KV, D"},
            {"v", "B, S, KV, D"},
            {"mask", "*", OpInput::Kind::any, true},
            {"cu_seqlens", "L", OpInput::Kind::integer, true},
            optional_input(upstream_name, "B, T, H, D")},
           {"--scale", "--mask", "--window", "--softcap", "--layout", "--out-dtype"},
           [](const OpCall& call, const Group& world) {
             return run_attention(call, AttentionCall(call), world);
           },
           attention_formula,
           attention_mistakes,
           "smaller scores, keys and values without a large common part, and false or -inf to mask "
           "a whole row",
           {"lse", "mask.grad"}}};
}

}  // namespace goldshard
