#include "train/trainer.hpp"

#include <goldshard/parallel/pipeline.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

std::unique_ptr<Optimizer> make_optimizer(const Parameters& parameters, const Recipe& recipe,
                                          const Layout& layout, const ParallelGroups& groups) {
  const OptimizerOptions options{.max_grad_norm = recipe.clip,
                                 .loss_scale = recipe.first_loss_scale()};
  if (layout.zero) return std::make_unique<Zero1>(parameters, groups, recipe.adamw, options);
  return std::make_unique<DataParallel>(parameters, groups, recipe.adamw, options);
}

void record_whole(Trace* trace, const std::string& name, const Tensor& value) {
  if (trace != nullptr) trace->push_back({name, value, Slice(value.shape())});
}

}  // namespace

Trainer::Trainer(const Job& job, const Layout& layout, const Group& world)
    : batches_(job.batches),
      recipe_(job.recipe),
      layout_(layout),
      groups_(layout.groups(world)),
      model_(job.model, groups_, {recipe_.dtype, layout.sequence_parallel}),
      optimizer_(make_optimizer(model_.parameters(), recipe_, layout, groups_)) {}

Tensor Trainer::forward_and_backward(std::int64_t number, Trace* trace) const {
  const TokenBatch batch = batches_(number);
  const Tensor targets = shifted_labels(batch);
  // Every rank sees the global batch, so all count the same N without being told.
  const auto valid_tokens =
      static_cast<std::int64_t>(sum(not_equal(targets, ignored_label)).item());
  const Range samples = layout_.share(groups_.world.rank(), Axis::data, targets.size(0));
  if (trace != nullptr) {
    const Slice mine = Slice(targets.shape()).with(0, samples);
    trace->push_back({"input_ids", slice(batch.input_ids, mine), mine});
    trace->push_back({"labels", slice(batch.labels, mine), mine});
  }

  const auto forward = [&](int micro_batch, const std::optional<Variable>& input) {
    if (observer_) observer_(Phase::forward, micro_batch);
    const Range rows = layout_.micro_batch(samples, micro_batch);
    const Pass pass{.input_ids = slice(batch.input_ids, 0, rows),
                    .global_batch = targets.size(0),
                    .samples = rows,
                    .positions = layout_.positions(groups_.world.rank(), targets.size(1)),
                    .dropout_probability = recipe_.dropout,
                    .seed = recipe_.seed,
                    .step = number,
                    .trace = trace,
                    .loss_scale = optimizer_->loss_scale()};
    Variable output = model_.forward(pass, input);
    if (groups_.pipeline.rank() + 1 == layout_.pp)
      output = vocab_parallel_cross_entropy(output, slice(targets, 0, rows), groups_.tensor);
    if (observer_)
      output.on_gradient([=, this](const Tensor&) { observer_(Phase::backward, micro_batch); });
    return output;
  };
  const double seed = optimizer_->loss_scale() / static_cast<double>(valid_tokens);

  Sum total = Sum::zero({});
  for (const Tensor& losses :
       run_pipeline(groups_.pipeline, forward, {layout_.micro_batches, seed}))
    total += Sum::over(losses, {0, 1});
  if (observer_) observer_(Phase::update, 0);
  return total.partial_over(groups_.data)
      .partial_over(groups_.pipeline)
      .round(DType::f32, {.divisor = valid_tokens, .tag = "loss"});
}

StepResult Trainer::step(std::int64_t number, Trace* trace) {
  for (const Parameter& parameter : parameters()) {
    if (trace != nullptr)
      trace->push_back({parameter.name(), parameter.master(), parameter.slice()});
  }
  const Tensor loss = forward_and_backward(number, trace);
  const StepReport report = optimizer_->step();

  if (trace != nullptr) {
    record_whole(trace, "loss", loss);
    for (auto parameter = parameters().rbegin(); parameter != parameters().rend(); ++parameter) {
      const auto found = report.gradients.find(parameter->name());
      if (found != report.gradients.end())
        trace->push_back({found->first + ".grad", found->second.value, found->second.slice});
    }
    record_whole(trace, "grad_norm", full({}, report.grad_norm));
    const Trace updated = state(".updated");
    trace->insert(trace->end(), updated.begin(), updated.end());
  }
  return {loss.item(), report.grad_norm, report.skipped};
}

std::int64_t Trainer::parameter_bytes() const {
  std::int64_t bytes = 0;
  for (const Parameter& parameter : parameters()) {
    bytes += parameter.master().byte_count();
    if (parameter.value().dtype() != DType::f32) bytes += parameter.value().byte_count();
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
  for (const Parameter& parameter : parameters()) {
    const std::string& name = parameter.name();
    if (const auto found = moments.parameters.find(name); found != moments.parameters.end()) {
      for (const auto& [key, value] : found->second.tensors)
        records.push_back({text(name, ".", key), value, found->second.slice});
    }
    records.push_back({name + weight_suffix, parameter.master(), parameter.slice()});
  }
  return records;
}

}  // namespace goldshard
