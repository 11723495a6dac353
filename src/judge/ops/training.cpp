// The lookup, the loss and the update.

#include <cmath>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "judge/bounds/softmax.hpp"
#include "judge/ops/layers.hpp"
#include "judge/statistics/narrow.hpp"
#include "nn/vocabulary.hpp"
#include "optim/update.hpp"

namespace goldshard {
namespace {

NamedTensors run_embedding(const OpCall& call, const Group& world) {
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Tensor& ids = call["ids"];
    (void)checked_ids("embedding: id", ids, call["weight"].size(0));
    const Tensor mine = own_share(reshape(ids, {ids.numel()}), 0, world);
    const Variable rows = take(copy_to_region(inputs.at("weight"), world), 0, mine);
    Shape shape = ids.shape();
    shape.push_back(call["weight"].size(1));
    return reshape(gather_from_region(rows, world, 0), shape);
  });
}

// `total` of the gradients [n, D] of the tokens that looked up each row.
template <class Result, class Total>
std::vector<Result> by_row(const OpCall& call, Total total) {
  std::vector<std::vector<std::int64_t>> users(call["weight"].size(0));
  std::int64_t token = 0;
  for (const std::int64_t id : call["ids"].to_vector<std::int64_t>())
    users.at(id).push_back(token++);
  const Tensor dy = reshape(call[upstream_name], {token, call["weight"].size(1)});
  std::vector<Result> rows;
  rows.reserve(users.size());
  for (const auto& tokens : users) {
    rows.push_back(reshape(total(take(dy, 0, Tensor::from_vector({std::ssize(tokens)}, tokens))),
                           {1, dy.size(1)}));
  }
  return rows;
}

Results embedding_formula(const OpCall& call) {
  if (!call.has(upstream_name) || call["weight"].numel() == 0) return {};
  return {{"weight.grad", concatenate(by_row<Bounded>(
                              call, [](const Tensor& dy) { return sum(Bounded(dy), 0); }))}};
}

OpMistakes embedding_mistakes(const OpCall& call, const NamedTensors&) {
  if (!call.has(upstream_name) || size_of(call.dtype) > 2) return {};
  const NarrowAccumulator narrow{call.dtype};
  return {{cause::narrow_accumulator, narrow.claim("the gradients of a row's tokens"),
           [=](const OpCall& wide) {
             const auto total = [=](const Tensor& dy) { return narrow.sum_of_rows(dy); };
             return NamedTensors{{"weight.grad", concatenate(by_row<Tensor>(wide, total), 0)}};
           }}};
}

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
  if (call["logits"].numel() == 0) return {};
  const Bounded x(call["logits"]);
  // Unfused kernels store each step of the log-softmax. Others subtract the logit from the whole
  // log-sum-exp, its shift included.
  const auto surprise_in = [&](DType dtype) {
    const auto keep = [=](const Bounded& step) { return stored(step, dtype); };
    const Bounded z = keep(bounds::shifted(x));
    const Bounded log_sum = keep(log(keep(row_sum(keep(exp(z))))));
    return with_errors(keep(log_sum - z), x + exactly(log_sum));
  };
  const DType dtype = call["logits"].dtype();
  const Bounded surprise = surprise_in(call.has_narrow_out ? dtype : DType::f32);
  const auto keep = [&](const Bounded& step) {
    return call.has_narrow_out ? stored(step, dtype) : step;
  };
  const Tensor places =
      reshape(arange(labels.numel()) * static_cast<double>(classes), labels.shape()) +
      maximum(labels, 0);
  const Bounded at_label =
      surprise.viewed([&](const Tensor& t) { return take(reshape(t, {-1}), 0, places); });
  const Bounded loss = smoothing == 0 ? at_label
                                      : keep((1 - smoothing) * at_label) +
                                            keep(smoothing * keep(row_mean(surprise)));
  const Bounded out = reshape(select(valid, loss, 0.0), call["labels"].shape());
  if (!call.has(upstream_name)) return {{"out", out}};

  const double each = smoothing / static_cast<double>(classes);
  const Bounded dy = stored(Bounded(unsqueeze(call[upstream_name], -1)), dtype);
  const Bounded target = select(is_label, Bounded(1 - smoothing + each), each);
  // The backward of an unfused log-softmax adds up the targets, though they come to 1.
  const Bounded kept = smoothing == 0 ? target : stored(keep(target), dtype);
  const Bounded p = stored(exp(-surprise_in(dtype)), dtype);
  const Bounded gradient = (smoothing == 0 ? p : p * row_sum(kept)) - kept;
  return {{"out", out}, {"logits.grad", select(valid, gradient * dy, 0.0)}};
}

OpMistakes cross_entropy_mistakes(const OpCall& call, const NamedTensors&) {
  OpMistakes all;
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call["logits"].dtype())) {
    const auto outcome = [=](const OpCall& wide) {
      const Tensor e = exp(wide["logits"] - unsqueeze(max(wide["logits"], -1), -1));
      const Tensor excess = select(greater_equal(wide["labels"], 0), sum(e, -1) / narrow.sum(e), 1);
      NamedTensors results = run_cross_entropy(wide, Group());
      results["out"] = results["out"] - log(excess);
      if (!wide.has(upstream_name)) return results;
      const Tensor gain = (excess - 1) * wide[upstream_name] / sum(e, -1);
      results["logits.grad"] = results["logits.grad"] + e * unsqueeze(gain, -1);
      return results;
    };
    all.push_back({cause::narrow_accumulator, narrow.claim("the exponentials"), outcome});
  }
  return all;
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
    const double power = std::pow(beta, step);
    const double off = power * (step + 1) * 0x1p-24;
    return 1 - Bounded({}, [=](std::int64_t) {
             return bounds::Number{power, off, off * off, 0, off * off};
           });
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

OpMistakes adamw_mistakes(const OpCall& call, const NamedTensors&) {
  OpMistakes all;
  const auto add = [&](const char* cause, const char* claim, auto spoil) {
    all.push_back({cause, claim, [=](OpCall other) {
                     spoil(other.settings);
                     return run_adamw(other, Group());
                   }});
  };
  add(cause::not_updated, "the weight is not updated", [](OpSettings& s) { s.adamw.lr = 0; });
  add(cause::weight_decay, "there is no weight decay",
      [](OpSettings& s) { s.adamw.weight_decay = 0; });
  add(cause::step_count, "the step count is one ahead", [](OpSettings& s) { ++s.step; });
  add(cause::step_count, "there is no bias correction", [](OpSettings& s) { s.step = 1 << 30; });
  if (call.settings.step > 1)
    add(cause::step_count, "the step count is one behind", [](OpSettings& s) { --s.step; });
  add(cause::epsilon, "the epsilon is {}", [](OpSettings&) {});
  return all;
}

}  // namespace

std::vector<Op> training_ops() {
  return {
      {"embedding",
       "The rows of weight; ranks split the ids",
       {{"weight", "V, D"},
        {"ids", "...", OpInput::Kind::integer},
        optional_input(upstream_name, "..., D")},
       {"--out-dtype"},
       run_embedding,
       embedding_formula,
       embedding_mistakes},
      {"cross_entropy",
       "Each token's loss, in f32; ranks split V",
       {{"logits", "..., V"},
        {"labels", "...", OpInput::Kind::integer},
        optional_input(upstream_name, "...")},
       {"--label-smoothing"},
       run_cross_entropy,
       cross_entropy_formula,
       cross_entropy_mistakes},
      {"adamw",
       "One update; also gives the new exp_avg and exp_avg_sq",
       {{"weight", "..."},
        {"grad", "..."},
        optional_input("exp_avg", "..."),
        optional_input("exp_avg_sq", "...")},
       {"--step", "--lr", "--betas", "--eps", "--weight-decay", "--out-dtype"},
       run_adamw,
       adamw_formula,
       adamw_mistakes},
  };
}

}  // namespace goldshard
