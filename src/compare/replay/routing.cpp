// From a router's logits to each token's experts and their weights, and the balancing loss.
//
// Near a tie either choice is right. So the replay follows the dump's choice. If that was not
// dumped, a token gets spare slots for the runners-up, whose weights are 0, and within a tie all
// weights are uncertain by about their size.

#include <algorithm>
#include <cmath>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/routing.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "judge/bounds/softmax.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard::replay {
namespace {

constexpr std::int64_t spare_slots = 2;

Tensor row_totals(const Tensor& x) {
  return unsqueeze(sum(x, -1), -1);
}

Tensor shares_of(const Tensor& logits) {
  return softmax(constant(logits)).value();
}

// The routers' logits among a call's inputs.
std::vector<Tensor> logits_in(const OpCall& in) {
  std::vector<Tensor> all;
  for (const auto& [name, x] : in.inputs) {
    if (name.starts_with("router ")) all.push_back(x);
  }
  return all;
}

// Between [B, T, E] and the [B, T, slots] of some `experts`. An id that is none counts for nothing.
Tensor picked(const Tensor& x, const Tensor& experts) {
  return sum(
      select(equal(unsqueeze(experts, -1), arange(x.size(-1), DType::f32)), unsqueeze(x, 2), 0),
      -1);
}

Tensor spread(const Tensor& x, const Tensor& experts, std::int64_t count) {
  return sum(select(equal(unsqueeze(experts, -1), arange(count, DType::f32)), unsqueeze(x, -1), 0),
             2);
}

// [B, T, E]: 1 for each token's `experts`.
Tensor members(const Tensor& experts, std::int64_t count) {
  return spread(ones(experts.shape()), experts, count);
}

// [B, T, E]: the root of the chance that each expert is on the other side of its token's cut, if
// the choice is made on probabilities of that `precision`. Within reach of the cut it is at least
// 1/12, so that a rare change of sides is no outlier.
Tensor near_cut(const Tensor& logits, const Tensor& stddevs, const Tensor& is_chosen,
                const Rounding& precision) {
  const auto of_score = [=](double z, double own) {
    return in_quadrature(own, precision.error_stddev(1),
                         bounds::operation.error_stddev(1 + std::abs(z), 3));
  };
  const Tensor own = pointwise(of_score, logits, stddevs);
  const Tensor inside = not_equal(is_chosen, 0);
  const Tensor weakest = unsqueeze(min(select(inside, logits, HUGE_VAL), -1), -1);
  const Tensor rival = unsqueeze(max(select(inside, -HUGE_VAL, logits), -1), -1);
  const auto chance = [reach = element_limit(logits.numel())](double gap, double a, double b) {
    const double d = gap / in_quadrature(a, b);
    return d <= reach ? std::sqrt(std::max(std::exp(-d * d / 2) / 2, 1.0 / 12)) : 0;
  };
  return pointwise(chance, select(inside, logits - rival, weakest - logits), own,
                   unsqueeze(max(own, -1), -1));
}

// The dump's choice passes, in any order, if it differs from the right one only in ties.
NodeId choice(Step& step, NodeId logits, const std::string& name, std::int64_t count) {
  const auto compute = [=](const OpCall& in) {
    return cast(choose_experts(in["logits"], count), DType::f32);
  };
  const auto stddev = [=, &setting = step.setting](const OpCall& in, const Tensor& chosen) {
    const std::int64_t all = in["logits"].size(-1);
    const Tensor dumped = setting.dumped(name, chosen);
    const Tensor right = members(chosen, all);
    const Tensor theirs = members(dumped, all);
    const Tensor ties =
        near_cut(in["logits"], in.placement.stddevs.at("logits"), right, bounds::operation);
    const Tensor fits =
        logical_and(equal(row_totals(minimum(theirs, 1)), static_cast<double>(count)),
                    equal(row_totals(select(equal(ties, 0), abs(theirs - right), 0)), 0));
    return select(fits, abs(dumped - chosen) * 100, 0);
  };
  const Inputs inputs{{"logits", logits}};
  if (!step.setting.is_dumped(name)) return step.label(step.add(own_node(inputs, compute)), name);
  Node node = own_node(inputs, compute, stddev);
  node.inherited_share = 1;
  node.mistakes.push_back(
      own_mistake(cause::routing, "tokens go to other experts than those with their highest scores",
                  [=, &setting = step.setting](const OpCall& in) {
                    return setting.dumped(name, compute(in));
                  }));
  node.mistakes.back().is_local = true;
  return step.label(step.add(node), name);
}

Node weights_of(const Step& step, const graph::Experts& op, Inputs inputs) {
  const auto of_all_slots = [count = op.per_token](const OpCall& in, bool normalizes) {
    const Tensor p = picked(shares_of(in["logits"]), in["experts"]);
    return normalizes ? p / row_totals(slice(p, 2, {0, count})) : p;
  };
  const auto weights = [=](bool normalizes) -> Compute {
    return [=](const OpCall& in) {
      return only(of_all_slots(in, normalizes), 2, {{0, op.per_token}});
    };
  };
  // The softmax is in f32. Its shares' relative errors pass to the weights, which are then stored.
  const auto stddev = [=, precision = step.precision](OpCall in, const Tensor& result) {
    const Tensor& experts = in["experts"];
    const Tensor of_logits = floats(in.placement.stddevs.at("logits"), in["logits"].shape());
    in.placement.stddevs["logits"] = of_logits * unsampled_share;
    const Tensor relative =
        bounds::Softmax(in.as_given("logits"), DType::f32)
            .shares()
            .tensor<float>([](const auto& p) {
              return std::sqrt(p.variance) / std::max(p.value, bounds::smallest_normal);
            });
    const auto of_element = [=](double w, double share) {
      return in_quadrature(precision.error_stddev(w), std::min(w * share, 1.0),
                           bounds::operation.error_stddev(w, 3));
    };
    Tensor own = pointwise(of_element, result, picked(relative, experts));
    if (experts.size(2) == op.per_token) return own;
    const Tensor is_chosen = members(slice(experts, 2, {0, op.per_token}), of_logits.size(-1));
    const Tensor ties = near_cut(in["logits"], of_logits, is_chosen, bounds::operation);
    return hypot(own, times(picked(ties, experts), of_all_slots(in, op.normalizes)));
  };
  Node node = own_node(std::move(inputs), weights(op.normalizes), stddev);
  node.inherited_share = 1;
  node.mistakes.push_back(own_mistake(cause::expert_weights,
                                      op.normalizes
                                          ? "a token's weights are not divided by their sum"
                                          : "a token's weights are divided by their sum",
                                      weights(!op.normalizes)));
  return node;
}

// With u = w · dw for each expert, centred if the weights are normalized, the softmax gives
// u - p Σ u. Any balancing gradient is by p.
Node logit_gradient(const Step& step, bool normalizes, Inputs inputs) {
  const auto compute = [=](const OpCall& in) {
    const Tensor p = shares_of(in["logits"]);
    const Tensor dw = normalizes ? in["dw"] - row_totals(in["w"] * in["dw"]) : in["dw"];
    Tensor u = spread(in["w"] * dw, in["experts"], p.size(-1));
    if (in.has("balancing")) u = u + p * in["balancing"];
    return u - p * row_totals(u);
  };
  // The terms cancel. Those of the balancing loss may be made in the run's dtype.
  const auto stddev = [precision = step.precision](const OpCall& in, const Tensor& result) {
    const Tensor p = shares_of(in["logits"]);
    const auto sizes = [&](const Tensor& u) { return abs(u) + p * row_totals(abs(u)); };
    const Tensor dw = abs(in["dw"]) + row_totals(abs(in["w"] * in["dw"]));
    const Tensor routed = sizes(spread(in["w"] * dw, in["experts"], p.size(-1)));
    const Tensor own = hypot(rounded(result, precision, 2), rounded(routed, bounds::operation, 8));
    return in.has("balancing") ? hypot(own, rounded(sizes(p * in["balancing"]), precision, 3))
                               : own;
  };
  Node node = own_node(std::move(inputs), compute, stddev);
  if (step.balancing) {
    node.inputs["balancing"] = step.balancing->gradient;
    node.add_mistake(cause::routing, "the balancing loss gives no gradient",
                     [](OpCall& in) { in.inputs.erase("balancing"); });
  }
  return node;
}

// [3, E], over the `counted` tokens [B, T, 1] of all routers: each expert's share of the choices,
// its mean probability, and 1 over the number of those tokens. `of_layer` stands for the choices.
Tensor loads(const std::vector<Tensor>& logits, const Tensor& counted,
             const std::function<Tensor(std::size_t)>& of_layer) {
  Tensor total = zeros({});
  for (std::size_t i = 0; i < logits.size(); ++i) {
    const auto over_tokens = [&](const Tensor& x) {
      return sum(as_matrix(select(not_equal(counted, 0), x, 0)), 0);
    };
    total = total + stack({over_tokens(of_layer(i)), over_tokens(shares_of(logits[i]))}, 0);
  }
  const double tokens = std::max(sum(counted).item() * static_cast<double>(logits.size()), 1.0);
  return concatenate({total, ones({1, total.size(1)})}, 0) / tokens;
}

}  // namespace

Routed route(Step& step, const Site& site, const graph::Experts& op) {
  const NodeId logits = site.inputs[1];
  step.router_logits["router " + site.call.name] = logits;
  const std::string name = step.model.input(site.call, 1).name + ".indices";
  NodeId experts = choice(step, logits, name, op.per_token);
  if (!step.setting.is_dumped(name)) {
    const Range spare{op.per_token, std::min(op.per_token + spare_slots, step.model.experts)};
    experts = step.add(own_node({{"logits", logits}, {"chosen", experts}}, [=](const OpCall& in) {
      const Tensor all = cast(choose_experts(in["logits"], spare.end), DType::f32);
      return concatenate({in["chosen"], slice(all, 2, spare)}, 2);
    }));
  }
  const NodeId weights = step.add(weights_of(step, op, {{"logits", logits}, {"experts", experts}}));
  return {experts, weights, [=, &step](NodeId dw) {
            return step.add(logit_gradient(
                step, op.normalizes,
                {{"logits", logits}, {"experts", experts}, {"w", weights}, {"dw", dw}}));
          }};
}

// transformers chooses anew for this loss, on probabilities in the run's dtype.
void add_balancing(Step& step) {
  const Setting& setting = step.setting;
  const std::int64_t all = step.model.experts;
  const auto is_experts = [](const graph::Call& call) { return call.is<graph::Experts>(); };
  const auto call = std::find_if(step.model.calls.begin(), step.model.calls.end(), is_experts);
  if (call == step.model.calls.end()) return;
  const auto chosen = [=,
                       count = std::get<graph::Experts>(call->op).per_token](const Tensor& logits) {
    return members(cast(choose_experts(logits, count), DType::f32), all);
  };
  const auto counted = [&setting] {
    return cast(unsqueeze(setting.batch.is_real.value(), -1), DType::f32);
  };
  const auto over = [=](const OpCall& in, const Tensor& tokens) {
    const std::vector<Tensor> logits = logits_in(in);
    return loads(logits, tokens, [&](std::size_t i) { return chosen(logits[i]); });
  };
  // Ties may all be broken one way, so a count is uncertain by a share of them.
  const auto load_stddev = [=, precision = step.precision](const OpCall& in, const Tensor& result) {
    const std::vector<Tensor> logits = logits_in(in);
    const std::vector<Tensor> stddevs = logits_in({in.placement.stddevs});
    const Tensor tied = loads(logits, counted(), [&](std::size_t i) {
      const Tensor root = near_cut(logits[i], stddevs[i], chosen(logits[i]), precision);
      return 2 * root * root;
    });
    const double each = slice(tied, 0, {2, 3}).to_vector()[0];
    const Tensor of_ties =
        pointwise([=](double share) { return std::sqrt(share * each + square(share / 4)); }, tied);
    const Tensor of_sums =
        hypot(rounded(result, precision), rounded(result, bounds::operation, 1 / each));
    return hypot(only(of_ties, 0, {{0, 1}}), only(of_sums, 0, {{1, 2}}));
  };
  Node of_all = own_node(
      step.router_logits, [=](const OpCall& in) { return over(in, counted()); }, load_stddev);
  of_all.inherited_share = 1;
  const Inputs inputs{{"loads", step.add(of_all)}};

  const auto times_choices = [factor = setting.recipe.router_loss * static_cast<double>(all)](
                                 const Tensor& rows, std::int64_t row) {
    return times(slice(rows, 0, {0, 1}) * slice(rows, 0, {row, row + 1}), factor);
  };
  const auto of_each_rank = [=](const OpCall& in) {
    const Layout& layout = in.placement.rank.layout;
    Tensor all_ranks = zeros({});
    for (int index = 0; index < layout.replicas(); ++index) {
      const Tensor own = only_tokens_of(counted(), layout, index * layout.tp);
      all_ranks = all_ranks + own * times_choices(over(in, own), 2);
    }
    return all_ranks / layout.replicas();
  };
  Node gradient = own_node(
      inputs, [=](const OpCall& in) { return counted() * times_choices(in["loads"], 2); },
      step.roundings(2));
  gradient.mistakes = {own_mistake(cause::local_statistic, Balancing::local_claim, of_each_rank)};
  gradient.inputs.insert(step.router_logits.begin(), step.router_logits.end());
  const Node loss = own_node(
      inputs, [=](const OpCall& in) { return sum(times_choices(in["loads"], 1)); },
      step.roundings(2));
  step.balancing = {
      step.add(loss), step.add(gradient), [=](const OpCall& in) {
        const DumpedRank& rank = in.placement.rank;
        return sum(times_choices(over(in, only_tokens_of(counted(), rank.layout, rank.rank)), 1));
      }};
}

}  // namespace goldshard::replay
