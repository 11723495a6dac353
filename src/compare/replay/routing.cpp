// From a router's logits to each token's experts and their weights, and the balancing loss.
//
// Near a tie either choice is right. So the replay follows the dump's choice. If that was not
// dumped, a token gets spare slots for the runners-up, whose weights are 0, and within a tie all
// weights are uncertain by about their size.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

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

// What experts are chosen by, and its σ. Only a sigmoid router has a correction bias.
Tensor scores_of(const OpCall& in) {
  return in.has("correction") ? sigmoid(in["logits"]) + in["correction"] : in["logits"];
}

Tensor score_stddevs(const OpCall& in) {
  Tensor of_logits = floats(in.placement.stddevs.at("logits"), in["logits"].shape());
  if (!in.has("correction")) return of_logits;
  const Tensor p = sigmoid(in["logits"]);
  // Logits that are known to be f32 have f32 sigmoids. Under autocast both are in the run's dtype.
  if (!any(greater(of_logits, 0)) && !fits_in(in["logits"], in.dtype)) return of_logits;
  return hypot(of_logits * p * (1 - p), rounded(p, computing_in(in.dtype)));
}

Tensor largest_of(const Tensor& scores, std::int64_t count) {
  return cast(choose_experts(scores, count), DType::f32);
}

// [B, T, groups]: 1 for each token's best groups, and how near each group is to that cut.
std::pair<Tensor, Tensor> best_groups(const OpCall& in, const ExpertGroups& groups) {
  const Tensor scores = group_scores(scores_of(in), groups.count);
  const Tensor kept = members(largest_of(scores, groups.kept), groups.count);
  const Tensor of_two = std::numbers::sqrt2 * unsqueeze(max(score_stddevs(in), -1), -1);
  return {kept, near_cut(scores, floats(of_two, scores.shape()), kept, bounds::operation)};
}

// The scores, with those outside a token's groups far below the others. A tie among groups goes to
// those that have some of the `wanted` experts, and then to those that offer the least.
Tensor open_scores(const OpCall& in, const ExpertGroups& groups, const Tensor& wanted) {
  Tensor scores = scores_of(in);
  if (groups.kept == groups.count) return scores;
  const Shape grid{scores.size(0), scores.size(1), groups.count, scores.size(2) / groups.count};
  const auto best_in_group = [&](const Tensor& x) { return max(reshape(x, grid), -1); };
  const auto [kept, ties] = best_groups(in, groups);
  const Tensor claims = 1 + minimum(best_in_group(wanted), 1) + sigmoid(-best_in_group(scores)) / 2;
  const Tensor open =
      members(largest_of(select(equal(ties, 0), 3 * kept, claims), groups.kept), groups.count);
  return select(reshape(broadcast_to(unsqueeze(equal(open, 1), -1), grid), scores.shape()), scores,
                unsqueeze(min(scores, -1), -1) - 1);
}

// The dump's choice passes, in any order, if it differs from the right one only in ties.
NodeId choice(Step& step, const Inputs& inputs, const std::string& name, const graph::Experts& op) {
  const std::int64_t count = op.per_token;
  const auto within = [=](const ExpertGroups& groups) -> Compute {
    return [=](const OpCall& in) {
      return largest_of(within_best_groups(scores_of(in), groups), count);
    };
  };
  const Compute compute = within(op.groups);
  const auto stddev = [=, &setting = step.setting](const OpCall& in, const Tensor& chosen) {
    const std::int64_t all = in["logits"].size(-1);
    const Tensor dumped = setting.dumped(name, chosen);
    const Tensor theirs = members(dumped, all);
    const Tensor scores = open_scores(in, op.groups, theirs);
    const Tensor right = members(largest_of(scores, count), all);
    const Tensor ties = near_cut(scores, score_stddevs(in), right, bounds::operation);
    const Tensor fits =
        logical_and(equal(row_totals(minimum(theirs, 1)), static_cast<double>(count)),
                    equal(row_totals(select(equal(ties, 0), abs(theirs - right), 0)), 0));
    return select(fits, abs(dumped - chosen) * 100, 0);
  };
  const bool is_dumped = step.setting.is_dumped(name);
  Node node = own_node(inputs, compute, is_dumped ? stddev : Stddev());
  node.call.dtype = step.setting.recipe.dtype;
  // A wrong choice may be dumped in any order too.
  const auto add = [&](const char* claim, const Compute& wrong) {
    const auto in_their_order = [=, &setting = step.setting](const OpCall& in) {
      const std::int64_t all = in["logits"].size(-1);
      const Tensor ours = wrong(in);
      const Tensor theirs = is_dumped ? setting.dumped(name, ours) : ours;
      return select(equal(row_totals(abs(members(ours, all) - members(theirs, all))), 0), theirs,
                    ours);
    };
    node.mistakes.push_back(own_mistake(cause::routing, claim, in_their_order));
  };
  if (op.is_sigmoid()) {
    add("experts are chosen without the correction bias", [=](OpCall in) {
      in.inputs["correction"] = zeros({});
      return compute(in);
    });
  }
  if (op.groups.kept < op.groups.count) add("experts are chosen from all groups", within({}));
  if (!is_dumped) return step.label(step.add(node), name);
  node.inherited_share = 1;
  node.mistakes.push_back(
      own_mistake(cause::routing, "tokens go to other experts than those with their highest scores",
                  [=, &setting = step.setting](const OpCall& in) {
                    return setting.dumped(name, compute(in));
                  }));
  node.mistakes.back().is_local = true;
  return step.label(step.add(node), name);
}

// After the chosen experts, those that a tie could put in their place. A tie among groups can
// replace them all.
Node with_spare_slots(Inputs inputs, const graph::Experts& op, std::int64_t all) {
  const ExpertGroups wider{op.groups.count, std::min(op.groups.kept + 1, op.groups.count)};
  const std::int64_t spares = spare_slots + (wider.kept > op.groups.kept ? op.per_token : 0);
  const Range spare{op.per_token, std::min(op.per_token + spares, all)};
  return own_node(std::move(inputs), [=](const OpCall& in) {
    const Tensor scores = select(equal(members(in["experts"], all), 0),
                                 within_best_groups(scores_of(in), wider), HUGE_VAL);
    return concatenate({in["experts"], slice(largest_of(scores, spare.end), 2, spare)}, 2);
  });
}

Tensor probabilities_of(const OpCall& in, const graph::Experts& op) {
  return op.is_sigmoid() ? sigmoid(in["logits"]) : shares_of(in["logits"]);
}

// From the probabilities `all`, the weight that each slot has if it is chosen.
Tensor slot_weights(const OpCall& in, const graph::Experts& op, const Tensor& all) {
  const Tensor p = picked(all, in["experts"]);
  const Tensor total = row_totals(slice(p, 2, {0, op.per_token})) + (op.is_sigmoid() ? 1e-20 : 0);
  return (op.normalizes ? p / total : p) * op.scale;
}

// [B, T, slots]: the root of the chance that a tie changes each weight whole.
Tensor tied_slots(const OpCall& in, const graph::Experts& op) {
  const Tensor chosen = members(slice(in["experts"], 2, {0, op.per_token}), in["logits"].size(-1));
  const Tensor ties =
      near_cut(open_scores(in, op.groups, chosen), score_stddevs(in), chosen, bounds::operation);
  if (!op.is_sigmoid()) return picked(ties, in["experts"]);
  // Experts that tie with their biases have other weights, so all of the token's change.
  const Tensor most = maximum(max(ties, -1), max(best_groups(in, op.groups).second, -1));
  return floats(unsqueeze(most, -1), in["experts"].shape());
}

Node weights_of(const Step& step, const graph::Experts& op, Inputs inputs) {
  const auto weights = [](const graph::Experts& form, bool with_bias = false) -> Compute {
    return [=](const OpCall& in) {
      const Tensor all = with_bias ? scores_of(in) : probabilities_of(in, form);
      return only(slot_weights(in, form, all), 2, {{0, form.per_token}});
    };
  };
  // The probabilities are f32. Their relative errors pass to the weights, which are then stored.
  const auto stddev = [=, precision = step.precision](const OpCall& in, const Tensor& result) {
    OpCall damped = in;
    damped.placement.stddevs["logits"] =
        floats(in.placement.stddevs.at("logits"), in["logits"].shape()) * unsampled_share;
    const Bounded logits = damped.as_given("logits");
    const Tensor relative =
        (op.is_sigmoid() ? 1 / (1 + exp(-logits)) : bounds::Softmax(logits, DType::f32).shares())
            .tensor<float>([](const auto& p) {
              return std::sqrt(p.variance) / std::max(p.value, bounds::smallest_normal);
            });
    const auto of_element = [precision, most = op.scale, roundings = op.is_sigmoid() ? 4.0 : 1](
                                double w, double share) {
      return in_quadrature(precision.error_stddev(w, roundings), std::min(w * share, most),
                           bounds::operation.error_stddev(w, 3));
    };
    Tensor own = pointwise(of_element, result, picked(relative, in["experts"]));
    if (in["experts"].size(2) == op.per_token) return own;
    return hypot(own, times(tied_slots(in, op), slot_weights(in, op, probabilities_of(in, op))));
  };
  Node node = own_node(std::move(inputs), weights(op), stddev);
  node.call.dtype = step.setting.recipe.dtype;
  node.inherited_share = 1;
  const auto add = [&](const char* claim, const auto& edit, bool with_bias = false) {
    graph::Experts wrong = op;
    edit(wrong);
    node.mistakes.push_back(own_mistake(cause::expert_weights, claim, weights(wrong, with_bias)));
  };
  add(op.normalizes ? "a token's weights are not divided by their sum"
                    : "a token's weights are divided by their sum",
      [](graph::Experts& wrong) { wrong.normalizes = !wrong.normalizes; });
  if (op.scale != 1) {
    add("the weights lack their scaling factor", [](graph::Experts& wrong) { wrong.scale = 1; });
    node.mistakes.back().is_factor = true;
  }
  if (!op.is_sigmoid()) return node;
  add("the weights come from a softmax, and not from sigmoids",
      [](graph::Experts& wrong) { wrong.scores = graph::Experts::Scores::softmax; });
  add(
      "the weights include the correction bias", [](graph::Experts&) {}, true);
  return node;
}

// With u = w · dw for each expert, centred if the weights are normalized, a softmax gives u - p Σ u
// and sigmoids u (1 - p). Any balancing gradient is by p.
Node logit_gradient(const Step& step, const graph::Experts& op, Inputs inputs) {
  const auto compute = [=](const OpCall& in) {
    const Tensor p = probabilities_of(in, op);
    const Tensor dw =
        op.normalizes ? in["dw"] - row_totals(in["w"] * in["dw"]) / op.scale : in["dw"];
    const Tensor u = spread(in["w"] * dw, in["experts"], p.size(-1));
    if (op.is_sigmoid()) return u * (1 - p);
    const Tensor balancing = in.has("balancing") ? p * in["balancing"] : zeros(p.shape());
    // Σ u is 0 but for the weights' errors, which a softmax of the chosen alone does not take back.
    const bool is_of_chosen = op.scores == graph::Experts::Scores::softmax_of_chosen;
    return u + balancing - p * row_totals(is_of_chosen ? balancing : u + balancing);
  };
  // The terms cancel. Those of the balancing loss may be made in the run's dtype.
  const auto stddev = [=, precision = step.precision](const OpCall& in, const Tensor& result) {
    const Tensor p = probabilities_of(in, op);
    const auto sizes = [&](const Tensor& u) {
      return op.is_sigmoid() ? abs(u) : abs(u) + p * row_totals(abs(u));
    };
    const Tensor dw = abs(in["dw"]) + row_totals(abs(in["w"] * in["dw"])) / op.scale;
    const Tensor routed = sizes(spread(in["w"] * dw, in["experts"], p.size(-1)));
    Tensor own = hypot(rounded(result, precision, 2), rounded(routed, bounds::operation, 8));
    if (const auto of_dw = in.placement.stddevs.find("dw"); of_dw != in.placement.stddevs.end()) {
      const Tensor each = spread(times(in["w"], of_dw->second), in["experts"], p.size(-1));
      own = hypot(own, op.is_sigmoid() ? each * (1 - p) : each);
    }
    if (op.is_sigmoid()) return hypot(own, routed * rounded(p, precision));  // That of 1 - p.
    return in.has("balancing") ? hypot(own, rounded(sizes(p * in["balancing"]), precision, 3))
                               : own;
  };
  Node node = own_node(std::move(inputs), compute, stddev);
  // The gradients of experts that were not chosen are then 0, so a row hardly vouches for samples.
  if (op.scores != graph::Experts::Scores::softmax) node.inherited_share = unsampled_share;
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
  Inputs inputs{{"logits", logits}};
  if (op.is_sigmoid()) inputs["correction"] = step.weights.at(site.call.weights.back());
  NodeId experts = choice(step, inputs, name, op);
  inputs["experts"] = experts;
  if (!step.setting.is_dumped(name))
    inputs["experts"] = experts = step.add(with_spare_slots(inputs, op, step.model.experts));
  const NodeId weights = step.add(weights_of(step, op, inputs));
  return {experts, weights, [=, &step](NodeId dw) {
            return step.add(logit_gradient(
                step, op, {{"logits", logits}, {"experts", experts}, {"w", weights}, {"dw", dw}}));
          }};
}

// transformers chooses anew for this loss, on probabilities in the run's dtype.
void add_balancing(Step& step) {
  const Setting& setting = step.setting;
  const std::int64_t all = step.model.experts;
  const auto is_experts = [](const graph::Call& call) { return call.is<graph::Experts>(); };
  const auto call = std::find_if(step.model.calls.begin(), step.model.calls.end(), is_experts);
  if (call == step.model.calls.end()) return;
  const auto chosen = [=, count = std::get<graph::Experts>(call->op).per_token](
                          const Tensor& logits) { return members(largest_of(logits, count), all); };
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
