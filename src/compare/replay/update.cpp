// The gradient norm, clipping, and the entry `adamw`.

#include <algorithm>
#include <cmath>
#include <utility>

#include "compare/replay/parts.hpp"

namespace goldshard::replay {
namespace {

// Of one gradient.
struct Norms {
  double elements;
  double whole;
  std::vector<double> on_ranks;

  // A node's value is one tensor, which has them in that order.
  explicit Norms(const Tensor& packed) : on_ranks(packed.to_vector()) {
    elements = on_ranks[0];
    whole = on_ranks[1];
    on_ranks.erase(on_ranks.begin(), on_ranks.begin() + 2);
  }
};

Node norms_of(const Setting& setting, const std::string& parameter, NodeId gradient) {
  return own_node({{"gradient", gradient}}, [&setting, parameter](const OpCall& in) {
    const Tensor& g = in["gradient"];
    std::vector<double> norms{static_cast<double>(g.numel()), norm(g)};
    std::map<std::string, double> known{{to_string(Slice(g.shape())), norms.back()}};
    for (int rank = 0; rank < setting.layout.ranks(); ++rank) {
      const Slice part = setting.locate(parameter + ".grad", rank);
      const auto [entry, is_new] = known.try_emplace(to_string(part));
      if (is_new) entry->second = norm(slice(g, part));
      norms.push_back(entry->second);
    }
    return Tensor({std::ssize(norms)}, norms);
  });
}

// The root of the sum of `squares` over the parameters.
Compute total_norm(const std::function<double(const Norms&, const DumpedRank&)>& squares) {
  return [=](const OpCall& in) {
    double total = 0;
    for (const auto& [parameter, norms] : in.inputs)
      total += squares(Norms(norms), in.placement.rank);
    return full({}, std::sqrt(total));
  };
}

void add_norm_mistakes(const Step& step, Node& node) {
  const auto add = [&](const char* cause, const char* claim, auto squares) {
    node.mistakes.push_back(own_mistake(cause, claim, total_norm(squares)));
  };
  add(cause::local_statistic, "each rank takes the norm of its own gradients only",
      [](const Norms& norms, const DumpedRank& rank) { return square(norms.on_ranks[rank.rank]); });
  add(cause::double_counted, "a gradient is counted once for every rank that holds it",
      [](const Norms& norms, const DumpedRank& rank) {
        double total = 0;
        for (int peer = 0; peer < rank.layout.ranks(); ++peer) {
          if (rank.layout.index(peer, Axis::data) + rank.layout.index(peer, Axis::context) == 0)
            total += square(norms.on_ranks[peer]);
        }
        return total;
      });
  add(cause::local_statistic, "each stage takes the norm of its own gradients only",
      [](const Norms& norms, const DumpedRank& rank) {
        const auto stage = norms.on_ranks.begin() + rank.peer(Axis::tensor, 0).rank;
        return *std::max_element(stage, stage + rank.layout.tp) > 0 ? square(norms.whole) : 0;
      });
  if (!step.model.is_tied) return;
  node.add_mistake(
      cause::double_counted, "the tied weight is counted twice",
      [tied = step.model.token_table().name](OpCall& in) { in.inputs["again"] = in[tied]; });
}

NodeId gradient_norm(Step& step) {
  Inputs inputs;
  for (const graph::Weight& weight : step.model.weights) {
    if (weight.is_buffer) continue;
    inputs[weight.name] =
        step.add(norms_of(step.setting, weight.name, step.gradients.at(weight.name)));
  }
  // Each gradient's norm may come from one f32 accumulator, and be rounded to the run's dtype.
  const auto stddev = [p = step.precision](const OpCall& in, const Tensor& result) {
    const double total = std::max(result.item(), 0x1p-126);
    double all = bounds::operation.error_stddev(total, 4);
    for (const auto& [parameter, packed] : in.inputs) {
      const Norms norms(packed);
      const double share = square(norms.whole) / total;
      all = in_quadrature(all, p.error_stddev(share), share * 0x1p-24 * std::sqrt(norms.elements));
    }
    return full({}, all);
  };
  const auto squares = [](const Norms& norms, const DumpedRank&) { return square(norms.whole); };
  Node node = own_node(inputs, total_norm(squares), stddev);
  add_norm_mistakes(step, node);
  node.narrow_roundings = 2;
  return step.label(step.add(node), "grad_norm");
}

// Clipping and the update are steep in places, where no derivative tells what an error leads to.
// They are evaluated this many σ to either side instead.
constexpr double reach = 4;

Node in_update(Node node, double narrow_roundings) {
  node.role = Role::update;
  node.inherited_share = 1;
  node.narrow_roundings = narrow_roundings;
  return node;
}

// Gradients may be clipped in the run's dtype, by a factor that is rounded to it too.
Node clipped(const Step& step, NodeId gradient, NodeId norm) {
  const auto factor = [clip = step.setting.recipe.clip](double total) {
    return clip == 0 ? 1 : std::min(1.0, clip / (std::max(total, 0.0) + 1e-6));
  };
  const auto compute = [=](const OpCall& in) {
    return times(in["grad"], factor(in["norm"].item()));
  };
  const auto stddev = [=, p = step.precision](const OpCall& in, const Tensor&) {
    const double total = in["norm"].item();
    const double off = reach * in.placement.stddevs.at("norm").item();
    const auto of_element = [p, by = factor(total),
                             of_factor = (factor(total - off) - factor(total + off)) / reach](
                                double g, double own) {
      return in_quadrature(own * by, g * of_factor, p.error_stddev(g * by, 3));
    };
    return pointwise(of_element, in["grad"], in.placement.stddevs.at("grad"));
  };
  Node node = own_node({{"grad", gradient}, {"norm", norm}}, compute, stddev);
  node.mistakes.push_back(own_mistake(cause::not_clipped, "the gradients are not clipped",
                                      [](const OpCall& in) { return in["grad"]; }));
  return in_update(node, 0);
}

Node adamw(const Step& step, const std::string& parameter, Inputs inputs,
           const std::function<void(OpCall&)>& prepare) {
  const Recipe& recipe = step.setting.recipe;
  Node node = in_update(step.entry("adamw", std::move(inputs), {prepare}), 3);
  node.call.dtype = DType::f32;
  node.call.placement.dtype = DType::f32;
  node.call.settings.adamw = recipe.adamw;
  node.call.settings.step = step.setting.optimizer_step;
  if (recipe.decays(parameter)) return node;
  node.call.settings.adamw.weight_decay = 0;
  node.add_mistake(cause::weight_decay, "the weight decays, although --no-decay exempts it",
                   [rule = recipe.adamw](OpCall& in) { in.settings.adamw = rule; });
  return node;
}

// The old moments may have been kept in the run's dtype, which loses no more than all of one.
NodeIds new_moments(Step& step, const std::string& parameter, const Inputs& inputs) {
  Node node = adamw(step, parameter, inputs, [p = step.precision](OpCall& in) {
    in.inputs["weight"] = in["grad"];  // Only its shape counts.
    const auto kept = [=](double old) { return std::min(p.error_stddev(old, 2), std::abs(old)); };
    for (const char* name : {"exp_avg", "exp_avg_sq"})
      in.placement.stddevs[name] = pointwise(kept, in[name]);
  });
  node.narrow_roundings = 4;
  node.mistakes.clear();
  node.entry_mistakes = {};
  return step.add_results(node, {"exp_avg", "exp_avg_sq"});
}

// Without a gradient, the entry takes moments that are larger by 1 / β to the new ones.
void undo_decay(OpCall& in) {
  const AdamW& rule = in.settings.adamw;
  for (const auto& [name, beta] : {std::pair{"exp_avg", rule.beta1}, {"exp_avg_sq", rule.beta2}})
    in.inputs[name] = times(in[name], 1 / beta);
}

// The errors that a gradient gives the two moments mostly cancel in the update, which a formula
// that follows them apart would hide.
Function with_steep_gradient(const Node& update) {
  return [formula = update.formula, run = update.run](OpCall in) {
    const Tensor stddev = std::exchange(in.placement.stddevs, {}).at("grad");
    NamedTensors results = formula(in);
    in.inputs["weight"] = zeros(in["weight"].shape());
    const auto move = [&, g = in["grad"]](double by) {
      in.inputs["grad"] = plus(g, times(stddev, by));
      return run(in).at("out");
    };
    const auto within = [&, right = move(0)](double by) {
      return maximum(abs(move(by) - right), abs(move(-by) - right));
    };
    // A gradient that is all noise, such as a key bias's, has the other sign half of the time.
    Tensor& own = results.at(stddev_of("out"));
    own = hypot(own, maximum(within(2 * reach) / reach, within(1) * 0.75));
    return results;
  };
}

void update_parameter(Step& step, const std::string& name, NodeId norm) {
  const Setting& setting = step.setting;
  const auto before = [&](const char* key) {
    return step.add(own_node({}, [&setting, full_name = name + key](const OpCall&) {
      return setting.earlier_moment(full_name);
    }));
  };
  const Inputs old{{"exp_avg", before(".exp_avg")},
                   {"exp_avg_sq", before(".exp_avg_sq")},
                   {"grad", step.add(clipped(step, step.gradients.at(name), norm))}};
  const NodeIds moments = new_moments(step, name, old);
  const Inputs fresh{{"exp_avg", step.label(moments[0], name + ".exp_avg")},
                     {"exp_avg_sq", step.label(moments[1], name + ".exp_avg_sq")}};
  const AdamW& rule = setting.recipe.adamw;
  const bool starts_from_moments = setting.is_dumped(name + ".exp_avg") &&
                                   setting.is_dumped(name + ".exp_avg_sq") &&
                                   std::min(rule.beta1, rule.beta2) > 0.01;
  const auto updated = [&](DType dtype) {
    Node node =
        starts_from_moments ? adamw(step, name, fresh, undo_decay) : adamw(step, name, old, {});
    if (!starts_from_moments) node.formula = with_steep_gradient(node);
    // Read again, so that the replay need not keep every weight until now.
    node.inputs["weight"] = step.add(own_node(
        {}, [&setting, name, dtype](const OpCall&) { return cast(setting.golden(name), dtype); }));
    node.narrow_operand = 2 * rule.lr;
    return step.add_results(node, {"out"})[0];
  };
  std::vector<Alternative> alternatives;
  if (setting.recipe.dtype != DType::f32) {
    alternatives.push_back(
        {updated(setting.recipe.dtype), "the update of a master that began as the rounded weight"});
  }
  step.label(updated(DType::f32), name + ".updated", alternatives);
}

}  // namespace

void update(Step& step) {
  const NodeId norm = gradient_norm(step);
  for (const graph::Weight& weight : step.model.weights) {
    if (!weight.is_buffer) update_parameter(step, weight.name, norm);
  }
}

}  // namespace goldshard::replay
