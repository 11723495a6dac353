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

struct OptimizerOptions {
  /// Clips the norm of all gradients together to this. 0 is off.
  double max_grad_norm = 0;
  /// The power of two by which the caller scales the loss at first. Gradients are divided by it.
  /// If one is not finite, all ranks skip the step and halve the scale.
  std::optional<double> loss_scale = {};

  // For `DataParallel` and ZeRO.
  /// The rank whose weights all start from.
  int root = 0;
  MissingGradient missing_gradient = MissingGradient::error;

  // For `Zero1` and `Zero2`.
  /// The rank that owns each parameter, in the order given, with a tied one listed once.
  std::vector<int> owners = {};
  Partition partition = Partition::rows;

  /// For all: the names of parameters that get no weight decay.
  std::vector<std::string> no_decay = {};
};

/// What a rank keeps for the part of one parameter that it updates.
struct ParameterState {
  Slice slice;
  /// How often it has been updated.
  std::int64_t step = 0;
  /// "exp_avg" and "exp_avg_sq" for AdamW; "momentum_buffer" for SGD with momentum.
  std::map<std::string, Tensor> tensors = {};
};

/// A rank's optimizer state, as a plain value that later steps do not change.
struct OptimizerState {
  std::map<std::string, ParameterState> parameters;
  double loss_scale = 1;
};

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

struct StepReport {
  /// Before clipping.
  double grad_norm = 0;
  /// The total of the ranks' weights, if they gave any.
  std::int64_t global_weight = 0;
  /// Whether an overflow under a loss scale left weights and moments as they were.
  bool skipped = false;
  /// By parameter: the part of its gradient that this rank computed, before clipping.
  std::map<std::string, Shard> gradients = {};
};

/// Rounds the parameters' gradients, clips them, updates the weights and clears the gradients.
/// If the parameters are sharded, a step is collective over their groups.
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

  StepReport step(const StepOptions& options = {});

  void set_learning_rate(double lr);
  /// What to multiply the next loss by.
  [[nodiscard]] double loss_scale() const;

  [[nodiscard]] OptimizerState state() const;
  /// Takes a state with the names and slices of `state()`. Data-parallel ranks all take theirs, or
  /// all throw. A loss scale other than 1 needs an optimizer that was given one. Weights are not
  /// part of the state: see `Parameter::assign`.
  void load_state(const OptimizerState& state);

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
