// From a router's logits to each token's experts and their weights, and the balancing loss.
//
// Near a tie either choice is right. So the replay follows the dump's choice. If that was not
// dumped, a token gets spare slots for the runners-up, whose weights are 0, and within a tie all
// weights are uncertain by about their size.

#include <algorithm>
#include <cmath>

#include <goldshard/nn/routing.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "judge/bounds/sums.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard::replay {
namespace {

using bounds::row_totals;

constexpr std::int64_t spare_slots = 2;

Tensor shares_of(const Tensor& logits) {
  const Tensor e = pointwise([](double z, double top) { return std::exp(z - top); }, logits,
                             unsqueeze(max(logits, -1), -1));
  return e / row_totals(e);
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
Tensor in_doubt(const Tensor& logits, const Tensor& stddevs, const Tensor& is_chosen,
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

// The dump's choice passes, in any order, if it differs from the right one only in what is in
// doubt.
NodeId choice(Step& step, NodeId logits, const std::string& name, std::int64_t count) {
  const auto compute = [=](const Values& in) {
    return cast(choose_experts(in[0], count), DType::f32);
  };
  const auto error_stddev = [=, &setting = step.setting](const Operands& at) {
    const std::int64_t all = at.values[0].size(-1);
    const Tensor dumped = setting.dumped(name, at.result);
    const Tensor right = members(at.result, all);
    const Tensor theirs = members(dumped, all);
    const Tensor doubt = in_doubt(at.values[0], at.error_stddevs[0], right, bounds::operation);
    const Tensor fits =
        logical_and(equal(row_totals(minimum(theirs, 1)), static_cast<double>(count)),
                    equal(row_totals(select(equal(doubt, 0), abs(theirs - right), 0)), 0));
    return select(fits, abs(dumped - at.result) * 100, 0);
  };
  const Mistake other{cause::routing,
                      "tokens go to other experts than those with their highest scores",
                      [=, &setting = step.setting](const Values& in, const Share&) {
                        return setting.dumped(name, compute(in));
                      },
                      true};
  Node node{{logits}, compute, error_stddev, {other}, Role::step, true};
  if (!step.setting.is_dumped(name)) node = {{logits}, compute};
  return step.label(step.add(node), name);
}

// Its inputs are the logits and the experts.
Node weights_of(const Step& step, const graph::Experts& op, NodeIds inputs) {
  const auto of_all_slots = [count = op.per_token](const Values& in, bool normalizes) {
    const Tensor p = picked(shares_of(in[0]), in[1]);
    return normalizes ? p / row_totals(slice(p, 2, {0, count})) : p;
  };
  const auto weights = [=](const Values& in, bool normalizes) {
    return only(of_all_slots(in, normalizes), 2, {{0, op.per_token}});
  };
  const auto error_stddev = [=, precision = step.precision](const Operands& at) {
    const Tensor& logits = at.values[0];
    const Tensor& experts = at.values[1];
    const auto of_element = [=](double w, double z, double top, double doubt) {
      return in_quadrature(precision.error_stddev(w), unsampled_stddev(w, doubt),
                           w * bounds::operation.error_stddev(1 + top - z, 4));
    };
    const Tensor stddevs = floats(at.error_stddevs[0], logits.shape());
    Tensor own = pointwise(of_element, at.result, picked(logits, experts),
                           unsqueeze(max(logits, -1), -1), picked(stddevs, experts));
    if (experts.size(2) == op.per_token) return own;
    const Tensor is_chosen = members(slice(experts, 2, {0, op.per_token}), logits.size(-1));
    const Tensor doubt = picked(in_doubt(logits, stddevs, is_chosen, bounds::operation), experts);
    return hypot(own, times(doubt, of_all_slots(at.values, op.normalizes)));
  };
  const Mistake flipped{
      cause::expert_weights,
      op.normalizes ? "a token's weights are not divided by their sum"
                    : "a token's weights are divided by their sum",
      [=](const Values& in, const Share&) { return weights(in, !op.normalizes); }};
  return {std::move(inputs), [=](const Values& in) { return weights(in, op.normalizes); },
          error_stddev,      {flipped},
          Role::step,        true};
}

// With u = w · dw for each expert, centred if the weights are normalized, the softmax gives
// u - p Σ u. Its inputs are the logits, the experts, w, dw and any balancing gradient.
Node logit_gradient(const Step& step, bool normalizes, NodeIds inputs) {
  const auto compute = [=](const Values& in) {
    const Tensor p = shares_of(in[0]);
    const Tensor dw = normalizes ? in[3] - row_totals(in[2] * in[3]) : in[3];
    Tensor u = spread(in[2] * dw, in[1], p.size(-1));
    if (in.size() > 4) u = u + p * in[4];
    return u - p * row_totals(u);
  };
  // The terms cancel. Those of the balancing loss may be made in the run's dtype.
  const auto error_stddev = [precision = step.precision](const Operands& at) {
    const Values& in = at.values;
    const Tensor p = shares_of(in[0]);
    const auto sizes = [&](const Tensor& u) { return abs(u) + p * row_totals(abs(u)); };
    const Tensor dw = abs(in[3]) + row_totals(abs(in[2] * in[3]));
    const Tensor routed = sizes(spread(in[2] * dw, in[1], p.size(-1)));
    const Tensor own =
        hypot(rounded(at.result, precision, 2), rounded(routed, bounds::operation, 8));
    return in.size() > 4 ? hypot(own, rounded(sizes(p * in[4]), precision, 3)) : own;
  };
  Node node{std::move(inputs), compute, error_stddev};
  if (step.balancing) {
    node.inputs.push_back(step.balancing->gradient);
    node.mistakes.push_back({cause::routing, "the balancing loss gives no gradient",
                             [=](const Values& in, const Share&) {
                               return compute({in.begin(), in.end() - 1});
                             }});
  }
  return node;
}

// [3, E], over the `counted` tokens [B, T, 1] of all routers: each expert's share of the choices,
// its mean probability, and 1 over the number of those tokens. `of_layer` stands for the choices.
Tensor loads(const Values& logits, const Tensor& counted,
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
  const NodeId logits = step.router_logits.emplace_back(site.inputs[1]);
  const std::string name = step.model.input(site.call, 1).name + ".indices";
  NodeId experts = choice(step, logits, name, op.per_token);
  if (!step.setting.is_dumped(name)) {
    const Range spare{op.per_token, std::min(op.per_token + spare_slots, step.model.experts)};
    experts = step.add({{logits, experts}, [=](const Values& in) {
                          const Tensor all = cast(choose_experts(in[0], spare.end), DType::f32);
                          return concatenate({in[1], slice(all, 2, spare)}, 2);
                        }});
  }
  const NodeId weights = step.add(weights_of(step, op, {logits, experts}));
  return {experts, weights, [=, &step](NodeId dw) {
            return step.add(logit_gradient(step, op.normalizes, {logits, experts, weights, dw}));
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
  const auto over = [=](const Values& in, const Tensor& tokens) {
    return loads(in, tokens, [&](std::size_t i) { return chosen(in[i]); });
  };
  // Ties may all be broken one way, so a count is uncertain by a share of them.
  const auto load_stddev = [=, precision = step.precision](const Operands& at) {
    const Tensor doubts = loads(at.values, counted(), [&](std::size_t i) {
      const Tensor doubt =
          in_doubt(at.values[i], at.error_stddevs[i], chosen(at.values[i]), precision);
      return 2 * doubt * doubt;
    });
    const double each = slice(doubts, 0, {2, 3}).to_vector()[0];
    const Tensor ties = pointwise(
        [=](double share) { return std::sqrt(share * each + square(share / 4)); }, doubts);
    const Tensor sums =
        hypot(rounded(at.result, precision), rounded(at.result, bounds::operation, 1 / each));
    return hypot(only(ties, 0, {{0, 1}}), only(sums, 0, {{1, 2}}));
  };
  const NodeId shares = step.add({step.router_logits,
                                  [=](const Values& in) { return over(in, counted()); },
                                  load_stddev,
                                  {},
                                  Role::step,
                                  true});

  const auto times_choices = [factor = setting.recipe.router_loss * static_cast<double>(all)](
                                 const Tensor& rows, std::int64_t row) {
    return times(slice(rows, 0, {0, 1}) * slice(rows, 0, {row, row + 1}), factor);
  };
  const auto of_each_rank = [=](const Values& in, const Share& share) {
    Tensor all_ranks = zeros({});
    for (int index = 0; index < share.layout.replicas(); ++index) {
      const Tensor own = only_tokens_of(counted(), share.layout, index * share.layout.tp);
      all_ranks = all_ranks + own * times_choices(over({in.begin() + 1, in.end()}, own), 2);
    }
    return all_ranks / share.layout.replicas();
  };
  Node gradient{{shares},
                [=](const Values& in) { return counted() * times_choices(in[0], 2); },
                step.roundings(2),
                {{cause::local_statistic, Balancing::local_claim, of_each_rank}}};
  gradient.inputs.insert(gradient.inputs.end(), step.router_logits.begin(),
                         step.router_logits.end());
  step.balancing = {step.add({{shares},
                              [=](const Values& in) { return sum(times_choices(in[0], 1)); },
                              step.roundings(2)}),
                    step.add(gradient), [=](const Values& logits, const Share& share) {
                      return sum(times_choices(
                          over(logits, only_tokens_of(counted(), share.layout, share.rank)), 1));
                    }};
}

}  // namespace goldshard::replay
