#include "optim/update.hpp"

#include <array>
#include <cmath>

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
Tensor adamw(const AdamW& rule, const Tensor& weight, const Tensor& gradient, double clip,
             ParameterState& state) {
  const std::array inputs{contiguous(weight), contiguous(gradient),
                          contiguous(state.tensors.at("exp_avg")),
                          contiguous(state.tensors.at("exp_avg_sq"))};
  const std::array outputs{allocate<T>(weight.shape()), allocate<T>(weight.shape()),
                           allocate<T>(weight.shape())};
  parallel_for(weight.numel(), elementwise_grain, [&](Range range) {
    const auto factor = static_cast<T>(clip);
    const auto decay = static_cast<T>(1 - rule.lr * rule.weight_decay);
    const auto rest1 = static_cast<T>(1 - rule.beta1);
    const auto beta2 = static_cast<T>(rule.beta2);
    const auto rest2 = static_cast<T>(1 - rule.beta2);
    const auto eps = static_cast<T>(rule.eps);
    const auto step_size = static_cast<T>(rule.lr / (1 - power(rule.beta1, state.step)));
    const auto correction = static_cast<T>(std::sqrt(1 - power(rule.beta2, state.step)));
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
  state.tensors["exp_avg"] = outputs[1].tensor;
  state.tensors["exp_avg_sq"] = outputs[2].tensor;
  return outputs[0].tensor;
}

Tensor sgd(const Sgd& rule, const Tensor& weight, const Tensor& gradient, double clip,
           ParameterState& state) {
  Tensor direction = gradient * clip;
  if (rule.weight_decay != 0) direction = direction + rule.weight_decay * weight;
  if (rule.momentum != 0) {
    Tensor& buffer = state.tensors.at("momentum_buffer");
    direction = buffer = rule.momentum * buffer + direction;
  }
  return weight - rule.lr * direction;
}

struct Setting {
  const char* name;
  double value;
  double limit = HUGE_VAL;
};

std::vector<Setting> settings_of(const UpdateRule& rule) {
  if (const auto* adam = std::get_if<AdamW>(&rule)) {
    return {{"lr", adam->lr},
            {"beta1", adam->beta1, 1},
            {"beta2", adam->beta2, 1},
            {"eps", adam->eps},
            {"weight_decay", adam->weight_decay}};
  }
  const Sgd& plain = std::get<Sgd>(rule);
  return {{"lr", plain.lr}, {"momentum", plain.momentum}, {"weight_decay", plain.weight_decay}};
}

const char* name_of(const UpdateRule& rule) {
  return std::holds_alternative<AdamW>(rule) ? "AdamW" : "SGD";
}

}  // namespace

void validate(const UpdateRule& rule) {
  for (const Setting& setting : settings_of(rule)) {
    if (setting.value >= 0 && setting.value < setting.limit) continue;
    refuse(name_of(rule), ": ", setting.name, " must be at least 0 and ",
           std::isinf(setting.limit) ? "finite" : "below 1", ", not ", setting.value);
  }
}

std::string to_string(const UpdateRule& rule) {
  std::string out = name_of(rule);
  for (const Setting& setting : settings_of(rule))
    out += text(" ", setting.name, "=", setting.value);
  return out;
}

std::vector<std::string> state_names(const UpdateRule& rule) {
  if (std::holds_alternative<AdamW>(rule)) return {"exp_avg", "exp_avg_sq"};
  if (std::get<Sgd>(rule).momentum != 0) return {"momentum_buffer"};
  return {};
}

Tensor update(const UpdateRule& rule, const Tensor& weight, const Tensor& gradient, double clip,
              ParameterState& state) {
  ++state.step;
  const auto* adam = std::get_if<AdamW>(&rule);
  if (adam == nullptr) return sgd(std::get<Sgd>(rule), weight, gradient, clip, state);
  return (weight.dtype() == DType::f64 ? adamw<double> : adamw<float>)(*adam, weight, gradient,
                                                                       clip, state);
}

}  // namespace goldshard
