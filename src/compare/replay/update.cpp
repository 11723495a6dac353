// The gradient norm, clipping and AdamW.

#include <algorithm>
#include <cmath>

#include "compare/replay/parts.hpp"
#include "core/text.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard::replay {
namespace {

// For one gradient: its number of elements, its norm, and the norm of each rank's part.
Node norms_of(const Setting& setting, const std::string& parameter, NodeId gradient) {
  return {{gradient}, [&setting, parameter](const Values& in) {
            std::vector<double> norms{static_cast<double>(in[0].numel()), norm(in[0])};
            std::map<std::string, double> known{{to_string(Slice(in[0].shape())), norms[1]}};
            for (int rank = 0; rank < setting.layout.ranks(); ++rank) {
              const Slice part = setting.locate(parameter + ".grad", rank);
              const auto [entry, is_new] = known.try_emplace(to_string(part));
              if (is_new) entry->second = norm(slice(in[0], part));
              norms.push_back(entry->second);
            }
            return Tensor({std::ssize(norms)}, norms);
          }};
}

// The root of the sum over parameters of `squares(norm of all, norms on the ranks)`.
Tensor total_norm(const Values& in, const std::function<double(double, const double*)>& squares) {
  double total = 0;
  for (const Tensor& norms : in) {
    const std::vector<double> values = norms.to_vector();
    total += squares(values[1], values.data() + 2);
  }
  return full({}, std::sqrt(total));
}

// A norm over the ranks that `counts` picks, with every copy that they hold counted.
Mistake norm_over(std::string cause, std::string claim,
                  const std::function<bool(int peer, const Share&)>& counts) {
  return {std::move(cause), std::move(claim), [=](const Values& in, const Share& share) {
            return total_norm(in, [&](double, const double* ranks) {
              double total = 0;
              for (int peer = 0; peer < share.layout.ranks(); ++peer)
                total += counts(peer, share) ? square(ranks[peer]) : 0;
              return total;
            });
          }};
}

std::vector<Mistake> norm_mistakes(const Setting& setting) {
  std::vector<Mistake> mistakes{
      norm_over(cause::local_statistic, "each rank takes the norm of its own gradients only",
                [](int peer, const Share& share) { return peer == share.rank; }),
      norm_over(cause::double_counted, "a gradient is counted once for every rank that holds it",
                [](int peer, const Share& share) {
                  return share.layout.index(peer, Axis::data) == 0 &&
                         share.layout.index(peer, Axis::context) == 0;
                }),
      {cause::local_statistic, "each stage takes the norm of its own gradients only",
       [](const Values& in, const Share& share) {
         return total_norm(in, [&](double all, const double* ranks) {
           const double* stage = ranks + share.peer(Axis::tensor, 0).rank;
           return *std::max_element(stage, stage + share.layout.tp) > 0 ? all * all : 0;
         });
       }}};
  if (!setting.config.graph->is_tied) return mistakes;
  mistakes.push_back(
      {cause::double_counted, "the tied weight is counted twice", [](Values in, const Share&) {
         in.push_back(in[0]);
         return total_norm(in, [](double all, const double*) { return all * all; });
       }});
  return mistakes;
}

NodeId gradient_norm(Step& step) {
  Node node{{}, [](const Values& in) {
              return total_norm(in, [](double all, const double*) { return all * all; });
            }};
  for (const graph::Weight& weight : step.model.weights) {
    node.inputs.push_back(
        step.add(norms_of(step.setting, weight.name, step.gradients.at(weight.name))));
  }
  // Each gradient's norm may come from one f32 accumulator, and be rounded to the run's dtype.
  node.error_stddev = [p = step.precision](const Operands& at) {
    const double total = std::max(at.result.item(), 0x1p-126);
    double error_stddev = bounds::operation.error_stddev(total, 4);
    for (const Tensor& norms : at.values) {
      const std::vector<double> values = norms.to_vector();
      const double share = square(values[1]) / total;
      error_stddev = in_quadrature(error_stddev, p.error_stddev(share),
                                   share * 0x1p-24 * std::sqrt(values[0]));
    }
    return full({}, error_stddev);
  };
  node.mistakes = norm_mistakes(step.setting);
  node.narrow_roundings = 2;
  return step.label(step.add(node), "grad_norm");
}

// All elements share this error, so its bound serves as its σ.
using bounds::beta_error;

// AdamW for one element. Clipping is part of it.
struct Adam {
  AdamW rule;
  double clip;
  double step;
  Rounding precision;
  // The decay that the other parameters have, if this one is exempt.
  double waived_decay = 0;
  Rounding wide = bounds::operation;

  [[nodiscard]] double factor(double norm) const {
    return clip == 0 ? 1 : std::min(1.0, clip / (norm + 1e-6));
  }
  [[nodiscard]] double first(double m, double g) const { return std::lerp(g, m, rule.beta1); }
  [[nodiscard]] double second(double v, double g) const { return std::lerp(g * g, v, rule.beta2); }

  // How far the weight moves, in units of the learning rate.
  [[nodiscard]] auto mover() const {
    return [fade1 = 1 - std::pow(rule.beta1, step), fade2 = 1 - std::pow(rule.beta2, step),
            eps = rule.eps](double m, double v) {
      return m == 0 ? 0 : m / fade1 / (std::sqrt(std::max(v, 0.0) / fade2) + eps);
    };
  }

  [[nodiscard]] Tensor moved(const Tensor& weight, const Tensor& m, const Tensor& v) const {
    const auto of_element = [this, move = mover()](double w, double mi, double vi) {
      return w * (1 - rule.lr * rule.weight_decay) - rule.lr * move(mi, vi);
    };
    return pointwise(of_element, weight, m, v);
  }

  // The σ of the new weight. Bias corrections are 1 - β^step, with the power in f32 too.
  [[nodiscard]] auto weight_stddev() const {
    const auto of_fade = [this](double beta) {
      const double power = std::pow(beta, step);
      return beta_error * in_quadrature(step, 2) * power / (1 - power);
    };
    return [this, fades = of_fade(rule.beta1) + of_fade(rule.beta2) / 2](double w, double move,
                                                                         double move_stddev) {
      return in_quadrature(wide.error_stddev(w, 2), wide.error_stddev(rule.lr, 16),
                           rule.lr * in_quadrature(move * fades, move_stddev));
    };
  }
};

// The update is steep where a gradient is near 0, so no derivative tells what its error leads to.
// It is evaluated this many σ to either side instead.
constexpr double reach = 4;

Node update_node(std::vector<NodeId> inputs, std::function<Tensor(const Values&)> compute,
                 std::function<Tensor(const Operands&)> error_stddev, double narrow_roundings) {
  return {std::move(inputs), std::move(compute), std::move(error_stddev), {}, Role::update, true,
          narrow_roundings};
}

// Gradients may be clipped in the run's dtype, by a factor that is rounded to it too.
Node clipped(const Adam& adam, NodeId gradient, NodeId norm) {
  const auto compute = [=](const Values& in) { return times(in[0], adam.factor(in[1].item())); };
  const auto error_stddev = [=](const Operands& at) {
    const double total = at.values[1].item();
    const double factor = adam.factor(total);
    const double doubt = (adam.factor(std::max(total - reach * at.error_stddevs[1].item(), 0.0)) -
                          adam.factor(total + reach * at.error_stddevs[1].item())) /
                         reach;
    const auto of_element = [=](double g, double own) {
      return in_quadrature(own * factor, g * doubt, adam.precision.error_stddev(g * factor, 3));
    };
    return pointwise(of_element, at.values[0], at.error_stddevs[0]);
  };
  Node node = update_node({gradient, norm}, compute, error_stddev, 0);
  node.mistakes.push_back({cause::not_clipped, "the gradients are not clipped",
                           [](const Values& in, const Share&) { return in[0]; }});
  return node;
}

// Its inputs are the moment before the step and the clipped gradient.
template <auto next>
Node moment(const Adam& adam, double beta, NodeId before, NodeId gradient) {
  const auto compute = [=](const Values& in) {
    return pointwise([&](double old, double g) { return (adam.*next)(old, g); }, in[0], in[1]);
  };
  const auto error_stddev = [=](const Operands& at) {
    const auto of_element = [&](double old, double g, double doubt) {
      const double added = (adam.*next)(0, std::abs(g));
      const double change = (adam.*next)(0, std::abs(g) + reach * doubt) - added;
      // Rounding the old moment loses no more than all of it.
      const double of_old = std::min(adam.precision.error_stddev(old, 2), std::abs(old));
      return in_quadrature(change / reach, of_old, added * beta_error / (1 - beta));
    };
    return pointwise(of_element, at.values[0], at.values[1], at.error_stddevs[1]);
  };
  return update_node({before, gradient}, compute, error_stddev, 4);
}

void finish_update(Node& node, const Adam& adam,
                   const std::function<Tensor(const Adam&, const Values&)>& compute) {
  const auto add = [&](const char* cause, const char* claim, auto spoil) {
    Adam wrong = adam;
    spoil(wrong);
    node.mistakes.push_back(
        {cause, claim, [=](const Values& in, const Share&) { return compute(wrong, in); }});
  };
  node.narrow_operand = 2 * adam.rule.lr;
  node.mistakes.push_back({cause::epsilon,
                           text("Adam's epsilon is {}, and not ", brief(adam.rule.eps)),
                           [=](const Values& in, const Share& share) {
                             Adam wrong = adam;
                             wrong.rule.eps = share.epsilon;
                             return compute(wrong, in);
                           }});
  add(cause::not_updated, "the weight is not updated", [](Adam& a) { a.rule.lr = 0; });
  add(cause::weight_decay, "there is no weight decay", [](Adam& a) { a.rule.weight_decay = 0; });
  if (adam.waived_decay != 0) {
    add(cause::weight_decay, "the weight decays, although --no-decay exempts it",
        [](Adam& a) { a.rule.weight_decay = a.waived_decay; });
  }
  add(cause::step_count, "Adam's step count starts again at 1", [](Adam& a) { a.step = 1; });
  add(cause::step_count, "Adam's step count is one ahead", [](Adam& a) { a.step += 1; });
  add(cause::step_count, "Adam has no bias correction", [](Adam& a) { a.step = HUGE_VAL; });
}

// Its inputs are the weight and the new moments.
Node updated_from_moments(const Adam& adam, std::vector<NodeId> inputs) {
  const auto compute = [](const Adam& a, const Values& in) { return a.moved(in[0], in[1], in[2]); };
  const auto error_stddev = [=](const Operands& at) {
    const auto of_element = [move = adam.mover(), total = adam.weight_stddev()](
                                double w, double m, double v, double dm, double dv) {
      const double farthest = move(std::abs(m) + reach * dm, v - reach * dv);
      const double right = move(std::abs(m), v);
      return total(w, right, std::min(farthest - right, reach) / reach);
    };
    return pointwise(of_element, at.values[0], at.values[1], at.values[2], at.error_stddevs[1],
                     at.error_stddevs[2]);
  };
  Node node = update_node(std::move(inputs), std::bind_front(compute, adam), error_stddev, 3);
  finish_update(node, adam, compute);
  return node;
}

// Its inputs are the weight, the old moments and the clipped gradient. The new moments' errors
// mostly cancel in the update, which a detour through them would hide.
Node updated_from_gradient(const Adam& adam, std::vector<NodeId> inputs) {
  const auto compute = [](const Adam& a, const Values& in) {
    return a.moved(in[0],
                   pointwise([&](double m, double g) { return a.first(m, g); }, in[1], in[3]),
                   pointwise([&](double v, double g) { return a.second(v, g); }, in[2], in[3]));
  };
  const auto error_stddev = [=](const Operands& at) {
    const auto of_element = [&, move = adam.mover(), total = adam.weight_stddev()](
                                double w, double m, double v, double g, double doubt) {
      const double right = move(adam.first(m, g), adam.second(v, g));
      const auto change = [&](double by) {
        return std::abs(move(adam.first(m, g + by), adam.second(v, g + by)) - right);
      };
      const auto within = [&](double by) { return std::max(change(by), change(-by)); };
      // A gradient that is all noise, such as a key bias's, has the other sign half of the time.
      return total(w, right, std::max(within(2 * reach * doubt) / reach, within(doubt) * 0.75));
    };
    return pointwise(of_element, at.values[0], at.values[1], at.values[2], at.values[3],
                     at.error_stddevs[3]);
  };
  Node node = update_node(std::move(inputs), std::bind_front(compute, adam), error_stddev, 3);
  finish_update(node, adam, compute);
  return node;
}

void update_parameter(Step& step, const std::string& name, NodeId norm) {
  const Setting& setting = step.setting;
  Adam adam{setting.recipe.adamw, setting.recipe.clip, static_cast<double>(setting.optimizer_step),
            step.precision};
  if (!setting.recipe.decays(name)) std::swap(adam.rule.weight_decay, adam.waived_decay);
  const auto before = [&](const char* key) {
    return step.add({{}, [&setting, full_name = name + key](const Values&) {
                       return setting.earlier_moment(full_name);
                     }});
  };
  const NodeId old_m = before(".exp_avg");
  const NodeId old_v = before(".exp_avg_sq");
  const NodeId g = step.add(clipped(adam, step.gradients.at(name), norm));
  const NodeId m = step.label(step.add(moment<&Adam::first>(adam, adam.rule.beta1, old_m, g)),
                              name + ".exp_avg");
  const NodeId v = step.label(step.add(moment<&Adam::second>(adam, adam.rule.beta2, old_v, g)),
                              name + ".exp_avg_sq");
  const auto updated = [&](NodeId weight) {
    const bool has_moments =
        setting.is_dumped(name + ".exp_avg") && setting.is_dumped(name + ".exp_avg_sq");
    return step.add(has_moments ? updated_from_moments(adam, {weight, m, v})
                                : updated_from_gradient(adam, {weight, old_m, old_v, g}));
  };
  // Read again, so that the replay need not keep every weight until now.
  const auto weight_as = [&](DType dtype) {
    return step.add(
        {{}, [&setting, name, dtype](const Values&) { return cast(setting.golden(name), dtype); }});
  };
  std::vector<Alternative> alternatives;
  if (setting.recipe.dtype != DType::f32) {
    alternatives.push_back({updated(weight_as(setting.recipe.dtype)),
                            "the update of a master that began as the rounded weight"});
  }
  step.label(updated(weight_as(DType::f32)), name + ".updated", alternatives);
}

}  // namespace

void update(Step& step) {
  const NodeId norm = gradient_norm(step);
  for (const graph::Weight& weight : step.model.weights) update_parameter(step, weight.name, norm);
}

}  // namespace goldshard::replay
