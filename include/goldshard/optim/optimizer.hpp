#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/nn/parameter.hpp>
#include <goldshard/optim/rules.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {

/// What data parallelism does when some ranks have a gradient for a parameter and others do not.
/// One that has a gradient on no rank is left alone, without weight decay, as in PyTorch. If any
/// shard of a weight has a gradient, the other shards have zeros.
enum class MissingGradient { error, zero };

/// How `Zero1` shares out the parameters when no owners are given.
enum class Partition {
  /// Each rank owns a balanced range of the first axis of every parameter.
  rows,
  /// Whole parameters, largest first, each to the rank that owns least, as in PyTorch.
  parameters,
};

/// What an optimizer does around its update rule.
struct OptimizerOptions {
  /// Clips the norm of all gradients together to this. 0 is off.
  double max_grad_norm = 0;
  /// The power of two by which the caller scales the loss at first. Gradients are divided by it.
  /// If one is not finite, all ranks skip the step and halve the scale.
  std::optional<double> loss_scale = {};

  /// For `DataParallel` and ZeRO: the rank whose weights all start from.
  int root = 0;
  /// For `DataParallel` and ZeRO: what to do if only some ranks have a gradient.
  MissingGradient missing_gradient = MissingGradient::error;

  /// For `Zero1` and `Zero2`: the rank that owns each parameter, in the order given. A tied one is
  /// listed once, and a frozen one is listed too.
  std::vector<int> owners = {};
  /// For `Zero1` and `Zero2` without `owners`.
  Partition partition = Partition::rows;

  /// The names of parameters that get no weight decay.
  std::vector<std::string> no_decay = {};
};

/// What a rank keeps for the part of one parameter that it updates.
struct ParameterState {
  /// Where the tensors lie in the unsharded weight.
  Slice slice;
  /// How often it has been updated.
  std::int64_t step = 0;
  /// One for each of the rule's `state_names`, such as "exp_avg" and "exp_avg_sq" for AdamW.
  std::map<std::string, Tensor> tensors = {};
};

/// A rank's optimizer state, as a plain value that later steps do not change.
struct OptimizerState {
  /// By name. Frozen parameters, and those of which the rank updates no part, are left out.
  std::map<std::string, ParameterState> parameters;
  /// The current loss scale.
  double loss_scale = 1;
};

/// Options for one call of `Optimizer::step`.
struct StepOptions {
  /// Leave it out if the loss is already divided by the global count: the ranks' terms just add.
  /// For a summed loss it is this rank's samples or tokens, and the rounded gradient is divided by
  /// their total. A rank whose weight is 0 adds nothing.
  ///
  /// The total is over the optimizer's data group. Tensor ranks and pipeline stages share their
  /// samples, and must pass the same weight. A gradient that lies on any other group is an
  /// InputError.
  std::optional<std::int64_t> local_weight = {};
  /// Without it, the step reports the gradients and their norm, and leaves weights and moments
  /// alone.
  bool update = true;
};

/// What `Optimizer::step` found.
struct StepReport {
  /// The norm of all gradients together, before clipping.
  double grad_norm = 0;
  /// The total of the ranks' weights, if they gave any.
  std::int64_t global_weight = 0;
  /// Whether an overflow under a loss scale left weights and moments as they were.
  bool skipped = false;
  /// By parameter: the part of its gradient that this rank computed, before clipping.
  std::map<std::string, Shard> gradients = {};
};

/// Rounds the parameters' gradients, clips them, updates the weights and clears the gradients.
/// If the parameters are sharded, a step is collective over their groups. Frozen parameters may be
/// listed: they get no state and no update, but `Zero3` shards them like the others.
///
/// Give any of the optimizers all of a rank's `ParallelGroups`. It throws InputError if the graph
/// has used pipeline stages, context ranks or expert ranks that it was not given.
class Optimizer {
 public:
  /// A tied parameter may be listed more than once. Different ones need different names.
  Optimizer(const Parameters& parameters, const UpdateRule& rule,
            const OptimizerOptions& options = {});
  /// With several data-parallel ranks, every parameter must be `split_over` or `summed_over` their
  /// group, as in a model with experts; otherwise this throws InputError.
  Optimizer(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
            const OptimizerOptions& options = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  virtual ~Optimizer();

  /// Makes one update from the gradients of all calls of `backward` since the last. If the rule
  /// throws, the parameters before that one have already been updated.
  StepReport step(const StepOptions& options = {});

  /// Replaces the rule's `lr` from the next step on.
  void set_learning_rate(double lr);
  /// What to multiply the next loss by.
  [[nodiscard]] double loss_scale() const;

  /// This rank's shard of the optimizer state.
  [[nodiscard]] OptimizerState state() const;
  /// Takes a state with the names and slices of `state()`. Collective, as a step is: data-parallel
  /// ranks all take theirs, or all throw. A loss scale other than 1 needs an optimizer that was
  /// given one. Weights are not part of the state: see `Parameter::assign`.
  void load_state(const OptimizerState& state);
  /// The same from the `state()` of every rank of an earlier run, which may have had any layout.
  /// Throws InputError if they leave out part of a parameter, or are from different steps.
  void load_states(const std::vector<OptimizerState>& saved);

 private:
  friend class DataParallel;
  friend class Zero1;
  friend class Zero2;
  friend class Zero3;
  class Engine;
  explicit Optimizer(std::unique_ptr<Engine> engine);

  std::unique_ptr<Engine> engine_;
};

/// Every rank of the data group holds the model and runs its own samples. Gradients are
/// all-reduced, and every rank makes the same update.
///
/// Construction is collective: all ranks accept the set-up or all throw, and the root's weights
/// replace the others'. A parameter that is split over `ParallelGroups::expert` has its replicas in
/// `expert_data` instead.
class DataParallel : public Optimizer {
 public:
  DataParallel(const Parameters& parameters, const Group& data, const UpdateRule& rule,
               const OptimizerOptions& options = {});
  DataParallel(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
               const OptimizerOptions& options = {});
};

/// The same with ZeRO stage 1 (Rajbhandari et al. 2020): gradients are reduce-scattered, a rank
/// keeps state only for what it owns, and the updated weights are all-gathered.
class Zero1 : public Optimizer {
 public:
  Zero1(const Parameters& parameters, const Group& data, const UpdateRule& rule,
        const OptimizerOptions& options = {});
  Zero1(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
        const OptimizerOptions& options = {});
};

/// Stage 2: between calls of `backward`, the terms of a gradient go to their owners, unrounded,
/// once they outweigh the owner's share of the totals. So the data ranks must all call `backward`
/// alike, and a step in which terms have travelled takes no `local_weight` of 0.
class Zero2 : public Optimizer {
 public:
  Zero2(const Parameters& parameters, const Group& data, const UpdateRule& rule,
        const OptimizerOptions& options = {});
  Zero2(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
        const OptimizerOptions& options = {});
};

/// Stage 3, as in FSDP: a rank also keeps only its rows of each weight. Run each layer while a
/// `Gathered` of its parameters lives.
class Zero3 : public Optimizer {
 public:
  Zero3(const Parameters& parameters, const Group& data, const UpdateRule& rule,
        const OptimizerOptions& options = {});
  Zero3(const Parameters& parameters, const ParallelGroups& groups, const UpdateRule& rule,
        const OptimizerOptions& options = {});
};

}  // namespace goldshard
