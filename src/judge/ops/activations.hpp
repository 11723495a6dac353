#pragma once

#include <goldshard/autodiff/variable.hpp>

#include "judge/ops/op.hpp"

namespace goldshard {

/// A function's value and its derivative.
struct Curve {
  Bounded value;
  Bounded slope;
};

/// The steps of a formula, in a kernel that may store each of them as `dtype`.
struct Steps {
  DType dtype;

  [[nodiscard]] Bounded keep(const Bounded& x) const { return stored(x, dtype); }
  /// The constant may be held as `dtype` too.
  [[nodiscard]] Bounded times(double constant, const Bounded& x) const {
    return keep(bounds::held_as(constant, dtype) * x);
  }
};

/// An elementwise function. `op`, Python, the models and `compare` all take it from one of these.
struct ActivationEntry {
  std::string name;
  std::string summary;
  /// What transformers' configs call it.
  std::vector<std::string> config_names;
  Variable (*layer)(const Variable&);
  /// The textbook's formula. It shares no code with the layer, so each checks the other.
  Curve (*curve)(const Steps&, const Bounded& x);
  /// An activation that differs from this one by less than 16-bit rounding, if there is one.
  std::string twin = {};
  /// Whether it only passes or blocks values, and so rounds nothing. Its slope then jumps.
  bool is_switch = false;
};

[[nodiscard]] const std::vector<ActivationEntry>& all_activations();
[[nodiscard]] const ActivationEntry& find_activation(const std::string& name);

/// The entries for activation(x), and for activation(gate) times up.
[[nodiscard]] Op plain_op(const ActivationEntry& activation);
[[nodiscard]] Op gated_op(const ActivationEntry& activation);
/// The latter's formula, with "gate.grad" and "up.grad" if there is a `dy`.
[[nodiscard]] Results gated_formula(const ActivationEntry& activation, const Steps& steps,
                                    const Bounded& gate, const Bounded& up,
                                    const std::optional<Bounded>& dy);

/// cap · tanh(x / cap), and its entry, whose cap is that of the settings.
[[nodiscard]] Curve soft_cap(const Steps& steps, const Bounded& x, double cap);
[[nodiscard]] Op softcap_op();
template <class Run>
[[nodiscard]] Mistake without_cap(Run run) {
  return wrong_call(run, cause::missing_cap, "the soft cap is left out",
                    [](OpCall& call) { call.settings.softcap.reset(); });
}

}  // namespace goldshard
