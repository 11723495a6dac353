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
  if (!settings.window || *settings.window >= scores[3] + scores[2]) return seen;
  return logical_and(seen, less(own - static_cast<double>(*settings.window), keys));
}

std::optional<Tensor> AttentionCall::documents() const {
  if (call_.has("documents")) return call_["documents"];
  if (!call_.has("cu_seqlens")) return std::nullopt;
  const Tensor starts = unsqueeze(cast(call_["cu_seqlens"], DType::i64), 1);
  return unsqueeze(sum(cast(less_equal(starts, arange(scores[3])), DType::i64), 0), 0);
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
  added = select(visible(queries), added, -HUGE_VAL);
  if (const std::optional<Tensor> all = documents()) {
    const Tensor own = slice(*all, 0, {sample, sample + 1});
    added = select(equal(transpose(slice(own, 1, queries)), own), added, -HUGE_VAL);
  }
  if (!call_.settings.keyless) return added;
  return select(equal(unsqueeze(max(added, -1), -1), -HUGE_VAL), *call_.settings.keyless, added);
}

double AttentionCall::scale() const {
  return call_.settings.scale.value_or(1 / std::sqrt(static_cast<double>(call_["q"].size(3))));
}

namespace {

// The library's own causal mask needs no tensor of all the scores.
AttentionOptions options_of(const OpCall& call, const AttentionCall& at, const Group& world) {
  const OpSettings& settings = call.settings;
  AttentionOptions options{.scale = settings.scale,
                           .causal = false,
                           .dropout = settings.dropout,
                           .softcap = settings.softcap};
  if (settings.keyless) {
    std::vector<Tensor> samples;
    for (std::int64_t sample = 0; sample < at.scores[0]; ++sample)
      samples.push_back(cast(at.bias(sample, 0, {0, at.scores[2]}), DType::f32));
    options.bias = unsqueeze(stack(samples, 0), 1);
    return options;
  }
  options.causal = settings.causality == Causality::bottom_right && at.slip == 0 &&
                   at.scores[2] <= at.scores[3] && settings.window.value_or(1) > 0;
  if (options.causal) options.window = settings.window;
  if (!options.causal) options.mask = at.visible({0, at.scores[2]});
  if (const auto documents = at.documents()) options.documents = own_share(*documents, 0, world);
  if (!call.has("mask")) return options;
  Shape shape = broadcast_shapes("attention", call["mask"].shape(), {at.scores[0], 1, 1, 1});
  const Tensor mask = own_share(broadcast_to(call["mask"], shape), 0, world);
  if (is_float(mask.dtype())) options.bias = mask;
  if (!is_float(mask.dtype()))
    options.mask = options.mask ? logical_and(*options.mask, mask) : mask;
  return options;
}

}  // namespace

// Ranks share out the samples.
NamedTensors run_attention(const OpCall& call, const AttentionCall& at, const Group& world) {
  const auto transposed = [&](const Variable& x) {
    return call.settings.heads_first ? transpose(x, 1, 2) : x;
  };
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    AttentionOptions options = options_of(call, at, world);
    if (call.has("sinks")) options.sinks = copy_to_region(inputs.at("sinks"), world);
    std::vector<Variable> qkv;
    for (const char* name : {"q", "k", "v"})
      qkv.push_back(transposed(own_rows(inputs.at(name), world)));
    return gather_from_region(transposed(attention(qkv[0], qkv[1], qkv[2], options)), world, 0);
  });
}

std::vector<Op> attention_ops() {
  Op op{"attention",
        "Causal by default; KV divides H",
        {{"q", "B, T, H, D"},
         {"k", "B, S, KV, D"},
         {"v", "B, S, KV, E"},
         {"mask", "*", OpInput::Kind::any, true},
         {"cu_seqlens", "L", OpInput::Kind::integer, true},
         optional_input("sinks", "H"),
         optional_input(upstream_name, "B, T, H, E")},
        {"--scale", "--mask", "--window", "--softcap", "--layout", "--out-dtype"},
        [](const OpCall& call, const Group& world) {
          return run_attention(call, AttentionCall(call), world);
        },
        attention_formula,
        attention_mistakes,
        "smaller scores, keys and values without a large common part, and false or -inf to mask "
        "a whole row",
        {"lse", "mask.grad"}};
  op.can_understate = true;
  return {op};
}

}  // namespace goldshard
