#include <goldshard/optim/rules.hpp>

#include <array>
#include <cmath>
#include <initializer_list>
#include <stdexcept>

#include <goldshard/tensor/elementwise.hpp>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// By squaring, since libm's pow differs between machines.
double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

// One loop instead of a dozen tensor ops, since it passes over every weight. Each operation on a
// `T` is still a primitive, rounded once.
template <class T>
Tensor adamw(const AdamW& rule, Update& update) {
  const Tensor& weight = update.weight;
  const std::array inputs{contiguous(weight), contiguous(update.unclipped_gradient),
                          contiguous(update.state["exp_avg"]),
                          contiguous(update.state["exp_avg_sq"])};
  for (const Tensor& input : inputs) {
    if (describe(input) == describe(weight) && input.dtype() == dtype_of<T>()) continue;
    refuse(
        "AdamW: the weight, its gradient, exp_avg and exp_avg_sq must have one shape, in f32 or "
        "f64, but the weight is ",
        describe(weight), " and one of them ", describe(input));
  }
  const std::array outputs{allocate<T>(weight.shape()), allocate<T>(weight.shape()),
                           allocate<T>(weight.shape())};
  parallel_for(weight.numel(), elementwise_grain, [&](Range range) {
    const auto factor = static_cast<T>(update.clip);
    const auto decay = static_cast<T>(1 - rule.lr * rule.weight_decay);
    const auto rest1 = static_cast<T>(1 - rule.beta1);
    const auto beta2 = static_cast<T>(rule.beta2);
    const auto rest2 = static_cast<T>(1 - rule.beta2);
    const auto eps = static_cast<T>(rule.eps);
    const auto step_size = static_cast<T>(rule.lr / (1 - power(rule.beta1, update.step)));
    const auto correction = static_cast<T>(std::sqrt(1 - power(rule.beta2, update.step)));
    const auto run = [=](const T* p, const T* raw, const T* old_m, const T* old_v,
                         T* __restrict new_p, T* __restrict new_m, T* __restrict new_v) {
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        const T g = raw[i] * factor;
        const T m = old_m[i] + rest1 * (g - old_m[i]);
        const T v = old_v[i] * beta2 + rest2 * g * g;
        new_p[i] = canonical(p[i] * decay - step_size * (m / (std::sqrt(v) / correction + eps)));
        new_m[i] = canonical(m);
        new_v[i] = canonical(v);
      }
    };
    run(data_of<T>(inputs[0]), data_of<T>(inputs[1]), data_of<T>(inputs[2]), data_of<T>(inputs[3]),
        outputs[0].data, outputs[1].data, outputs[2].data);
  });
  update.state["exp_avg"] = outputs[1].tensor;
  update.state["exp_avg_sq"] = outputs[2].tensor;
  return outputs[0].tensor;
}

struct Setting {
  const char* name;
  double value;
  double limit = HUGE_VAL;
};

std::string checked(const char* rule, std::initializer_list<Setting> settings) {
  std::string out = rule;
  for (const Setting& setting : settings) {
    if (!(setting.value >= 0 && setting.value < setting.limit)) {
      refuse(rule, ": ", setting.name, " must be at least 0 and ",
             std::isinf(setting.limit) ? "finite" : "below 1", ", not ", setting.value);
    }
    out += text(" ", setting.name, "=", setting.value);
  }
  return out;
}

std::string shapes_of(const Tensor& weight, const std::map<std::string, Tensor>& state) {
  std::string out = "the weight " + describe(weight);
  for (const auto& [key, tensor] : state) out += text(", ", key, " ", describe(tensor));
  return out;
}

}  // namespace

Tensor Update::gradient() const {
  return unclipped_gradient * clip;
}

std::vector<std::string> AdamW::state_names(const WeightInfo& /*info*/) {
  return {"exp_avg", "exp_avg_sq"};
}

Tensor AdamW::update(Update& update) const {
  return (update.weight.dtype() == DType::f64 ? adamw<double> : adamw<float>)(*this, update);
}

std::string AdamW::check() const {
  return checked("AdamW", {{"lr", lr},
                           {"beta1", beta1, 1},
                           {"beta2", beta2, 1},
                           {"eps", eps},
                           {"weight_decay", weight_decay}});
}

std::vector<std::string> Sgd::state_names(const WeightInfo& /*info*/) const {
  if (momentum == 0) return {};
  return {"momentum_buffer"};
}

Tensor Sgd::update(Update& update) const {
  Tensor direction = update.gradient();
  if (weight_decay != 0) direction = direction + weight_decay * update.weight;
  if (momentum != 0) {
    Tensor& buffer = update.state["momentum_buffer"];
    direction = buffer = momentum * buffer + direction;
  }
  return update.weight - lr * direction;
}

std::string Sgd::check() const {
  return checked("SGD", {{"lr", lr}, {"momentum", momentum}, {"weight_decay", weight_decay}});
}

std::vector<std::string> UpdateRule::state_names(const WeightInfo& info) const {
  return state_names_(info);
}

Tensor UpdateRule::update(Update& update) const {
  const std::string before = shapes_of(update.weight, update.state);
  Tensor weight;
  try {
    weight = update_(*this, update);
  } catch (const std::out_of_range& error) {
    refuse("for \"", update.info.name, "\" the update rule looked up something that is not there (",
           error.what(), "); it was given ", before);
  }
  if (const std::string after = shapes_of(weight, update.state); after != before) {
    refuse("for \"", update.info.name, "\" the update rule was given ", before, ", but left ",
           after,
           "; list each state tensor in state_names, keep each dtype, and take the part() of a "
           "whole() tensor");
  }
  return weight;
}

std::string UpdateRule::check() const {
  const std::string own = check_ ? check_(*this) + "\n" : "";
  return own + checked("the update rule", {{"lr", lr}, {"weight_decay", weight_decay}});
}

}  // namespace goldshard
