#include "train/trainer.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/parallel/context.hpp>
#include <goldshard/parallel/pipeline.hpp>
#include <goldshard/parallel/vocabulary.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/meter.hpp"
#include "core/text.hpp"
#include "nn/masters.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

Parameters trained(const Stage& model) {
  Parameters all = model.parameters();
  std::erase_if(all, [&](const Parameter& p) { return model.graph().weight(p.name()).is_buffer; });
  return all;
}

template <class Kind>
std::unique_ptr<Optimizer> make(const Stage& model, const AdamW& rule,
                                const OptimizerOptions& options) {
  return std::make_unique<Kind>(trained(model), model.groups(), rule, options);
}

std::unique_ptr<Optimizer> make_optimizer(const Stage& model, const Recipe& recipe) {
  OptimizerOptions options{.max_grad_norm = recipe.clip, .loss_scale = recipe.first_loss_scale()};
  for (const Parameter& parameter : trained(model)) {
    if (!recipe.decays(parameter.name())) options.no_decay.push_back(parameter.name());
  }
  using Make = std::unique_ptr<Optimizer> (*)(const Stage&, const AdamW&, const OptimizerOptions&);
  constexpr std::array<Make, 4> by_stage{make<DataParallel>, make<Zero1>, make<Zero2>, make<Zero3>};
  return by_stage.at(model.layout().zero)(model, recipe.adamw, options);
}

}  // namespace

std::string why_nothing_was_learnt(const std::vector<StepResult>& steps) {
  const auto learns = [](const StepResult& step) { return !step.skipped && step.grad_norm != 0; };
  if (std::any_of(steps.begin(), steps.end(), learns)) return "";
  if (std::all_of(steps.begin(), steps.end(), std::mem_fn(&StepResult::skipped)))
    return "every step overflowed and was skipped; give a lower --loss-scale, or more --steps";
  return "every gradient is zero; give a higher --loss-scale, or other weights or tokens";
}

Traced master_of(const Parameter& parameter, const std::string& suffix) {
  const Shard held = parameter.held();
  return {parameter.name() + suffix, held.value, held.slice};
}

Trainer::Trainer(const Job& job, const Layout& layout, const Group& world)
    : batches_(job.batches),
      recipe_(job.recipe),
      model_(job.model, layout, world, recipe_.dtype),
      optimizer_(make_optimizer(model_, recipe_)) {}

Tensor Trainer::forward_and_backward(std::int64_t number, const Tracer& trace, Phase until) const {
  const Layout& layout = model_.layout();
  const ParallelGroups& groups = model_.groups();
  const TokenBatch batch = batches_(number);
  const ModelInput tokens = model_input(batch);
  const Tensor targets = shifted_labels(batch);
  // Every rank sees the global batch, so all count the same N without being told.
  const auto valid_tokens =
      static_cast<std::int64_t>(sum(not_equal(targets, ignored_label)).item());
  const Range samples = layout.share(model_.rank(), Axis::data, targets.size(0));
  const ContextSplit context(targets.size(1), groups.context, layout.cp_order);
  if (trace) {
    const Slice mine = Slice(targets.shape()).with(0, samples);
    trace({"input_ids", slice(batch.input_ids, mine), mine});
    trace({"labels", slice(batch.labels, mine), mine});
  }

  // Runs all micro-batches as `pass` says, and returns this rank's terms of the summed loss.
  const auto run = [&](Pass pass, bool with_backward) {
    const auto run_forward = [&](int micro_batch, const std::optional<Variable>& input) {
      const Metered metered(MemoryUse::activations);
      if (observer_.on_phase) observer_.on_phase(Phase::forward, micro_batch);
      pass.samples = layout.micro_batch(samples, micro_batch);
      pass.input = tokens.rows(pass.samples);
      Variable output = forward(model_, pass, input);
      if (pass.on_subject) pass.on_subject("");
      if (model_.is_last()) {
        const Tensor own = context.own(slice(targets, 0, pass.samples));
        output = vocab_parallel_cross_entropy(output, own, groups.tensor);
      }
      if (observer_.on_phase) {
        output.on_gradient(
            [=, this](const Tensor&) { observer_.on_phase(Phase::backward, micro_batch); });
      }
      return output;
    };
    const Metered metered(MemoryUse::gradients);
    const double seed = optimizer_->loss_scale() / static_cast<double>(valid_tokens);
    Sum total = Sum::zero({});
    for (const Tensor& losses :
         run_pipeline(groups.pipeline, run_forward,
                      {layout.micro_batches, seed, with_backward, layout.schedule}))
      total += Sum::over(losses, {0, 1});
    return total;
  };

  Pass pass{.global_batch = targets.size(0),
            .dropout = recipe_.dropout,
            .seed = recipe_.seed,
            .step = number,
            .loss_scale = optimizer_->loss_scale(),
            .on_subject = observer_.on_subject,
            .linear_format = recipe_.linear_format,
            .scale_rule = recipe_.scale_rule};
  std::optional<Tensor> balancing_loss;
  if (recipe_.router_loss != 0) {
    // Its gradient needs the whole batch's counts, so a first pass does nothing but count.
    BalancingLoss tally(model_.graph().experts);
    pass.tally = &tally;
    (void)run(pass, false);
    pass.tally = nullptr;
    const auto [loss, gradient] =
        tally.total({groups.data, groups.pipeline}, recipe_.router_loss * pass.loss_scale);
    balancing_loss = loss * recipe_.router_loss;
    pass.balancing_gradient = gradient;
  }
  pass.trace = trace;
  const Sum total = run(pass, until != Phase::forward);

  if (observer_.on_phase) observer_.on_phase(Phase::update, 0);
  const Tensor loss = total.partial_over(groups.data)
                          .partial_over(groups.pipeline)
                          .round(DType::f32, {.divisor = valid_tokens, .tag = "loss"});
  return balancing_loss ? loss + *balancing_loss : loss;
}

StepResult Trainer::step(std::int64_t number, Trace* trace) {
  const Tracer keep = [=](const Traced& record) { trace->push_back(record); };
  return step(number, trace != nullptr ? keep : Tracer(), Phase::update);
}

StepResult Trainer::step(std::int64_t number, const Tracer& trace, Phase until) {
  const auto record = [&](const Traced& each) {
    if (trace) trace({each.name, unmetered(each.value), each.slice});
  };
  for (const Parameter& parameter : parameters()) record(master_of(parameter));
  const Tensor loss = forward_and_backward(number, trace ? record : Tracer(), until);
  record({"loss", loss, Slice(loss.shape())});
  if (until == Phase::forward) return {loss.item(), NAN, false};

  const StepReport report = optimizer_->step({.update = until == Phase::update});
  for (auto parameter = parameters().rbegin(); parameter != parameters().rend(); ++parameter) {
    const auto found = report.gradients.find(parameter->name());
    if (found != report.gradients.end())
      record({found->first + ".grad", found->second.value, found->second.slice});
  }
  record({"grad_norm", full({}, report.grad_norm), Slice(loss.shape())});
  if (trace && until == Phase::update) {
    for (const Traced& each : state(".updated")) record(each);
  }
  return {loss.item(), report.grad_norm, report.skipped};
}

std::int64_t Trainer::parameter_bytes() const {
  std::int64_t bytes = 0;
  for (const Parameter& parameter : parameters()) {
    const Tensor master = parameter.held().value;
    bytes += master.byte_count();
    if (recipe_.dtype != DType::f32 && !model_.graph().weight(parameter.name()).is_wide &&
        !Masters::keeps_rows(parameter))
      bytes += master.numel() * size_of(recipe_.dtype);
  }
  return bytes;
}

std::int64_t Trainer::optimizer_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [name, state] : optimizer_->state().parameters) {
    for (const auto& [key, moment] : state.tensors) bytes += moment.byte_count();
  }
  return bytes;
}

Trace Trainer::state(const std::string& weight_suffix) const {
  const OptimizerState moments = optimizer_->state();
  Trace records;
  for (const Parameter& parameter : trained(model_)) {
    const std::string& name = parameter.name();
    if (const auto found = moments.parameters.find(name); found != moments.parameters.end()) {
      for (const auto& [key, value] : found->second.tensors)
        records.push_back({text(name, ".", key), value, found->second.slice});
    }
    records.push_back(master_of(parameter, weight_suffix));
  }
  return records;
}

bool Trainer::has_finite_state() const {
  const Trace records = state();
  return std::all_of(records.begin(), records.end(),
                     [](const Traced& record) { return all(is_finite(record.value)); });
}

}  // namespace goldshard
