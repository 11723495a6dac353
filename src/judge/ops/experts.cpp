// A fused layer of SwiGLU experts. Each of the N tokens has k slots, and a slot has an expert and a
// weight. Ranks share out the tokens.

#include <goldshard/parallel/experts.hpp>

#include <utility>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/ops/activations.hpp"
#include "judge/ops/layers.hpp"
#include "judge/statistics/narrow.hpp"
#include "nn/vocabulary.hpp"

namespace goldshard {
namespace {

NamedTensors run_experts_with(const Experts::Activation& activation, const OpCall& call,
                              const Group& world) {
  const Tensor ids = checked_experts("experts: index", call["indices"], call["down"].size(0));
  if (call["gate_up"].size(1) != 2 * call["down"].size(2)) {
    refuse("experts: gate_up ", call["gate_up"].shape(), " must be [E, 2F, D] where down ",
           call["down"].shape(), " is [E, D, F]");
  }
  if (ids.size(1) == 0) refuse("experts: indices ", ids.shape(), " gives the tokens no expert");
  Parameters matrices;
  NamedTensors results = differentiate(call, call.dtype, [&](const Variables& inputs) {
    const auto shared = [&](const char* name) {
      return Parameter(name, inputs.at(name).value(),
                       {.summed_over = {world}, .equal_terms = EqualTerms::add});
    };
    const Experts layer(shared("gate_up"), shared("down"), {}, activation);
    matrices = layer.parameters();
    const Variable x = own_rows(inputs.at("x"), world);
    const Variable weights = own_rows(inputs.at("weights"), world);
    return gather_from_region(layer(x, own_share(ids, 0, world), weights), world, 0);
  });
  if (!call.has(upstream_name)) return results;
  for (const Parameter& each : matrices)
    results[each.name() + ".grad"] = each.grad_terms().value().round(call[each.name()].dtype());
  return results;
}

NamedTensors run_experts(const OpCall& call, const Group& world) {
  return run_experts_with(silu, call, world);
}

// The slots of all tokens, sorted by expert.
class Slots {
 public:
  explicit Slots(const OpCall& call)
      : shape_(call["indices"].shape()), own_(call["down"].size(0)), places_(numel(shape_)) {
    for (std::int64_t slot = 0; const auto id : call["indices"].to_vector<std::int64_t>())
      own_.at(id).push_back(slot++);
    for (std::int64_t place = 0; const auto& slots : own_) {
      for (const std::int64_t slot : slots) places_[slot] = place++;
    }
  }

  [[nodiscard]] std::int64_t count(std::int64_t expert) const { return std::ssize(own_[expert]); }
  // An expert's rows of x [N, D], and its elements of x [N, k] as a column.
  template <class T>
  [[nodiscard]] T rows(std::int64_t expert, const T& x) const {
    return take(x, 0, indices(expert) / static_cast<double>(shape_[1]));
  }
  [[nodiscard]] Tensor column(std::int64_t expert, const Tensor& x) const {
    return take(reshape(x, {x.numel(), 1}), 0, indices(expert));
  }
  // From the experts' rows, end to end, to [N, k, width].
  template <class T>
  [[nodiscard]] T by_token(const T& sorted) const {
    return take(sorted, 0, Tensor::from_vector(shape_, places_));
  }

 private:
  [[nodiscard]] Tensor indices(std::int64_t expert) const {
    return Tensor::from_vector({count(expert)}, own_[expert]);
  }

  Shape shape_;
  std::vector<std::vector<std::int64_t>> own_;
  std::vector<std::int64_t> places_;
};

template <class T>
T matrix_of(const T& all, std::int64_t expert) {
  return reshape(slice(all, 0, {expert, expert + 1}), without_axis(all.shape(), 0));
}

// Booleans [N, k, k]: which of a token's slots have the same expert.
Tensor same_expert(const OpCall& call) {
  return equal(unsqueeze(call["indices"], 2), unsqueeze(call["indices"], 1));
}

// The results of one expert. Those of the tokens have a row for each of its slots.
Results expert_formula(const OpCall& call, const Slots& slots, std::int64_t e,
                       const Tensor& repeats) {
  const Steps s{call.dtype_of("x")};
  const bounds::SumForm form{.understates = call.placement.sums.understates};
  const auto product = [&](const Bounded& a, const Factor& b) {
    return s.keep(matmul(a, b, form));
  };
  // Slots with the same token and expert make the same errors, which do not cancel in a sum.
  const auto repeated = [times = slots.column(e, repeats)](const Bounded& x) {
    if (all(equal(times, 1))) return x;
    return Bounded(
        {x.value(), x.worst(), x.variance() * times, x.in_row() * times, x.in_all() * times});
  };
  const Bounded x(slots.rows(e, call["x"]));
  const Bounded gate_up(matrix_of(call["gate_up"], e));
  const Bounded down(matrix_of(call["down"], e));
  const Bounded given(slots.column(e, call["weights"]));
  const Bounded w = call.dtype_of("weights") == s.dtype ? given : s.keep(given);
  const std::int64_t width = down.shape()[1];

  // Some kernels apply the weight before `down` and not after it, so h and dh are stored twice.
  std::optional<Bounded> dy;
  std::optional<Bounded> dr;
  std::optional<Bounded> dh;
  if (call.has(upstream_name)) {
    dy = Bounded(slots.rows(e, call[upstream_name]));
    dr = s.keep(*dy * w);
    dh = s.keep(product(*dr, down));
  }
  const Bounded both = product(x, {gate_up, true});
  const Results gated = gated_formula(find_activation("silu"), s, slice(both, 1, {0, width}),
                                      slice(both, 1, {width, 2 * width}), dh);
  const Bounded h = s.keep(s.keep(gated.at("out")));
  Results results{{"out", repeated(s.keep(product(h, {down, true}) * w))}};
  if (!dy || !dr) return results;

  // dw = Σ dy · (h downᵀ) = Σ (dy down) · h. The second form shows what the errors of h do.
  const Bounded r = product(exactly(h), {down, true});
  const Bounded g = product(*dy, down);
  results.emplace("weights.grad",
                  s.keep(with_errors(row_sum(s.keep(g * h)), row_sum(s.keep(*dy * r)))));
  const Bounded dboth =
      s.keep(bounds::concatenate({gated.at("gate.grad"), gated.at("up.grad")}, 1));
  results.emplace("x.grad", repeated(product(dboth, gate_up)));
  results.emplace("gate_up.grad", matmul({dboth, true}, x, form));
  results.emplace("down.grad", matmul({repeated(*dr), true}, repeated(h), form));
  return results;
}

Results experts_formula(const OpCall& whole) {
  OpCall call = whole;
  for (auto& [name, x] : call.inputs) x = x.ndim() == 2 ? call.probed(x) : x;
  if (call["x"].numel() == 0 || call["down"].numel() == 0) return {};
  const Slots slots(call);
  const Tensor repeats = cast(sum(same_expert(call), 2), DType::f64);
  std::map<std::string, std::vector<Bounded>> parts;
  for (std::int64_t e = 0; e < call["down"].size(0); ++e) {
    if (slots.count(e) > 0) {
      if (call.is_probe) return expert_formula(call, slots, e, repeats);
      for (const auto& [name, x] : expert_formula(call, slots, e, repeats))
        parts[name].push_back(x);
    } else if (call.has(upstream_name)) {
      for (const std::string name : {"gate_up", "down"})
        parts[name + ".grad"].emplace_back(zeros(without_axis(call[name].shape(), 0)));
    }
  }
  // A token's slots may be added one at a time, in the dtype of x.
  const bounds::SumForm form{bounds::storing(call.dtype_of("x")), call["indices"].size(1)};
  Results results;
  for (auto& [name, each] : parts) {
    Bounded all = concatenate(std::exchange(each, {}));
    const bool is_of_tokens = name == "out" || name == "x.grad";
    if (is_of_tokens || name == "weights.grad")
      all = all.settled().viewed([&](const Tensor& sorted) { return slots.by_token(sorted); });
    results.emplace(name, is_of_tokens
                              ? sum(all, 1, form)
                              : reshape(all, call[name.substr(0, name.find('.'))].shape()));
  }
  return results;
}

NamedTensors with_narrow_products(const OpCall& call, const NarrowAccumulator& narrow) {
  const auto linear = [=](const Variable& x, const Variable& w) {
    return record("narrow linear", narrow.matmul(x.value(), transpose(w.value())), {x, w},
                  [=, input = x.value(), matrix = w.value()](const Tensor& dy) {
                    return Gradients{Sum(narrow.matmul(dy, matrix)),
                                     Sum(narrow.matmul(transpose(dy), input))};
                  });
  };
  const Slots slots(call);
  const std::int64_t width = call["down"].size(2);
  return differentiate(call, DType::f32, [&](const Variables& in) {
    std::vector<Variable> results;
    for (std::int64_t e = 0; e < call["down"].size(0); ++e) {
      if (slots.count(e) == 0) continue;
      const Variable both = linear(slots.rows(e, in.at("x")), matrix_of(in.at("gate_up"), e));
      const std::vector<Variable> halves = split(both, 1, {width, width});
      const Variable h =
          cast(silu(cast(halves[0], narrow.dtype)) * cast(halves[1], narrow.dtype), DType::f32);
      results.push_back(linear(h, matrix_of(in.at("down"), e)));
    }
    return sum(slots.by_token(concatenate(results, 0)) * unsqueeze(in.at("weights"), 2), 1);
  });
}

// Row i of each gate_up is taken from row `order[i]`.
Mistake with_rows_from(const std::string& claim, const Tensor& order) {
  return {cause::permuted, claim, [=](OpCall call) {
            call.inputs["gate_up"] = take(call["gate_up"], 1, order);
            NamedTensors results = run_experts(call, Group());
            if (!call.has(upstream_name)) return results;
            Tensor& gradient = results.at("gate_up.grad");
            gradient = Sum(gradient)
                           .scatter_add(1, order.to_vector<std::int64_t>(), order.numel())
                           .round(DType::f32);
            return results;
          }};
}

// Each slot becomes a token of its own.
NamedTensors with_weights_first(OpCall call) {
  const Tensor weighted = unsqueeze(call["x"], 1) * unsqueeze(call["weights"], 2);
  const std::int64_t count = call["indices"].numel();
  call.inputs.erase(upstream_name);
  call.inputs["x"] = reshape(weighted, {count, -1});
  call.inputs["indices"] = reshape(call["indices"], {count, 1});
  call.inputs["weights"] = ones({count, 1});
  return {{"out", sum(reshape(run_experts(call, Group()).at("out"), weighted.shape()), 1)}};
}

Mistakes experts_mistakes(const OpCall& call, const NamedTensors&) {
  if (call["x"].numel() == 0 || call["down"].numel() == 0) return {};
  const std::int64_t width = call["down"].size(2);
  const Tensor rows = arange(2 * width);
  Mistakes all{
      with_rows_from("gate and up change places",
                     concatenate({arange({width, 2 * width}), arange(width)}, 0)),
      with_rows_from("the rows of gate and up are taken to alternate",
                     reshape(transpose(reshape(rows, {width, 2})), {-1})),
      {cause::expert_weights, "the weights are applied before the experts, and not after them",
       with_weights_first}};
  const auto with_weights = [&](const char* cause, const char* claim, const Tensor& wrong) {
    all.push_back(
        wrong_call(run_experts, cause, claim, [=](OpCall& c) { c.inputs["weights"] = wrong; }));
  };
  const Tensor w = cast(call["weights"], DType::f32);
  with_weights(cause::expert_weights, "the experts' weights are left out", ones(w.shape()));
  with_weights(cause::expert_weights, "each token's weights are divided by their sum",
               w / unsqueeze(sum(w, 1), 1));
  const Tensor slot = arange(w.size(1));
  const Tensor later = greater(slot, unsqueeze(slot, 1));
  for (const auto& [claim, is_lost] :
       {std::pair{"each token's last slot is left out",
                  equal(slot, static_cast<double>(w.size(1) - 1))},
        {"each expert overwrites a token's result, and does not add to it",
         less(call["indices"], unsqueeze(max(call["indices"], 1), 1))},
        {"of a token's slots that have the same expert, only the last counts",
         max(logical_and(same_expert(call), later), 2)}})
    with_weights(cause::lost_terms, claim, select(is_lost, 0, w));
  for (const ActivationEntry& other : all_activations()) {
    if (other.name == "silu") continue;
    all.push_back({cause::other_activation,
                   text("the activation is ", other.name, ", and not silu"),
                   [&](const OpCall& c) { return run_experts_with(other.layer, c, Group()); }});
  }
  for (const NarrowOperands& narrow : NarrowOperands::likely_for(call.dtype_of("x"))) {
    all.push_back(wrong_call(run_experts, narrow.cause, narrow.claim, [=](OpCall& c) {
      for (auto& [name, x] : c.inputs)
        x = name != "weights" && is_float(x.dtype()) ? narrow.apply(x) : x;
    }));
  }
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call.dtype_of("x"))) {
    all.push_back({cause::narrow_accumulator, narrow.claim("the products"),
                   [=](const OpCall& c) { return with_narrow_products(c, narrow); }});
  }
  return all;
}

}  // namespace

Op experts_op() {
  Op op{"experts",
        "Each token's weighted sum of SwiGLU experts; ranks split the tokens",
        {{"x", "N, D"},
         {"gate_up", "E, 2F, D"},
         {"down", "E, D, F"},
         {"indices", "N, k", OpInput::Kind::integer},
         {"weights", "N, k"},
         optional_input(upstream_name, "N, D")},
        {"--out-dtype"},
        run_experts,
        experts_formula,
        experts_mistakes};
  op.can_understate = true;
  return op;
}

}  // namespace goldshard
