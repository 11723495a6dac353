#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

/// Which weight an update rule is working on. It is the same on every layout.
struct WeightInfo {
  /// The parameter's name.
  std::string name = {};
  /// The shape of the unsharded weight.
  Shape shape = {};
};

/// What an update rule gets for one parameter in one step.
///
/// The tensors are this rank's shard, which may be empty. They have one shape, and the master's
/// dtype. Elementwise ops on them give the unsharded run's bits. Anything else, such as a norm or
/// a matrix product, must go through `whole`.
struct Update {
  /// The weight's name and unsharded shape.
  WeightInfo info = {};
  /// The master weight.
  Tensor weight = {};
  /// The gradient before clipping, for a rule that applies `clip` in a loop of its own.
  Tensor unclipped_gradient = {};
  /// The factor by which clipping scales all gradients.
  double clip = 1;
  /// Which update of this parameter this is, from 1.
  std::int64_t step = 1;
  /// A tensor for each of the rule's `state_names`, zeros at first. The rule replaces them with
  /// tensors of the same shape and dtype.
  std::map<std::string, Tensor> state = {};
  /// All-gathers a tensor that has the shape of `weight`, in any dtype, over the ZeRO, tensor and
  /// expert ranks. The result has the shape `info.shape`. Collective, so whether a rule calls it
  /// may depend on `info` and `step`, but not on the values or the shape of a shard.
  std::function<Tensor(const Tensor&)> whole = std::identity();
  /// This rank's shard of a tensor that has the shape `info.shape`. It sends nothing.
  std::function<Tensor(const Tensor&)> part = std::identity();

  /// The gradient of all ranks, after the loss scale and clipping.
  [[nodiscard]] Tensor gradient() const;
};

/// What a type needs to be an update rule:
///
/// - `double lr` and `double weight_decay`, which the optimizer sets in a copy of the rule for
///   `set_learning_rate` and `no_decay`;
/// - `state_names(info)`, which lists the state tensors that the rule keeps for a weight;
/// - `update(update)`, which replaces those tensors and returns the new weight.
///
/// It may also have `std::string check() const`, which throws InputError for a bad setting, and
/// otherwise describes the settings. Data-parallel ranks whose descriptions differ get a CommError.
template <class R>
concept Rule = requires(R& rule, const R& fixed, const WeightInfo& info, Update& update) {
  { rule.lr } -> std::same_as<double&>;
  { rule.weight_decay } -> std::same_as<double&>;
  { fixed.state_names(info) } -> std::convertible_to<std::vector<std::string>>;
  { fixed.update(update) } -> std::convertible_to<Tensor>;
};

/// PyTorch's AdamW, with its defaults. It is a `Rule`.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;

  /// "exp_avg" and "exp_avg_sq".
  [[nodiscard]] static std::vector<std::string> state_names(const WeightInfo& info);
  /// Advances the moments, and returns the new weight.
  [[nodiscard]] Tensor update(Update& update) const;
  /// Throws InputError unless all settings are finite and at least 0, and the betas are below 1.
  [[nodiscard]] std::string check() const;
};

/// PyTorch's SGD, without dampening or Nesterov's correction. It is a `Rule`.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;

  /// "momentum_buffer", unless `momentum` is 0.
  [[nodiscard]] std::vector<std::string> state_names(const WeightInfo& info) const;
  /// Advances the buffer, and returns the new weight.
  [[nodiscard]] Tensor update(Update& update) const;
  /// Throws InputError unless all settings are finite and at least 0.
  [[nodiscard]] std::string check() const;
};

/// A copy of any `Rule`, as the optimizers take it. By default it is `AdamW{}`.
class UpdateRule {
 public:
  template <Rule R = AdamW>
  UpdateRule(const R& rule = {})  // NOLINT(google-explicit-constructor)
      : lr(rule.lr),
        weight_decay(rule.weight_decay),
        state_names_([rule](const WeightInfo& info) { return rule.state_names(info); }),
        update_([rule](const UpdateRule& now, Update& u) { return now.set(rule).update(u); }) {
    if constexpr (requires { rule.check(); })
      check_ = [rule](const UpdateRule& now) { return now.set(rule).check(); };
  }

  /// The rule's own answer.
  [[nodiscard]] std::vector<std::string> state_names(const WeightInfo& info) const;
  /// Runs the rule. Throws InputError if it changes the shape or dtype of the weight or of a state
  /// tensor, or adds or removes one.
  [[nodiscard]] Tensor update(Update& update) const;
  /// The rule's own check, if it has one. `lr` and `weight_decay` must be finite and at least 0.
  [[nodiscard]] std::string check() const;

  double lr;            ///< Replaces the rule's own.
  double weight_decay;  ///< Replaces the rule's own.

 private:
  template <class R>
  [[nodiscard]] R set(R rule) const {
    rule.lr = lr;
    rule.weight_decay = weight_decay;
    return rule;
  }

  std::function<std::vector<std::string>(const WeightInfo&)> state_names_;
  std::function<Tensor(const UpdateRule&, Update&)> update_;
  std::function<std::string(const UpdateRule&)> check_;
};

}  // namespace goldshard
