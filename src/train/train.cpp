#include "train/train.hpp"

#include <chrono>
#include <cmath>

#include <goldshard/comm/collectives.hpp>

namespace goldshard {
namespace {

bool on_any_rank(bool mine, const Group& world, const std::string& tag) {
  const Tensor flag = full({}, mine ? 1 : 0, DType::i32);
  return all_reduce(flag, world, {.op = ReduceOp::max, .tag = tag}).item() != 0;
}

TrainedStep timed_step(Trainer& trainer, std::int64_t number) {
  const auto start = std::chrono::steady_clock::now();
  const StepResult result = trainer.step(number);
  return {result, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()};
}

Digest state_digest(const Trainer& trainer, const Group& world) {
  Digest digest;
  collect(trainer.state(), world, [&](const Traced& record, const Origin& origin) {
    if (!origin.is_replica) digest.add(record.name, record.value, record.slice);
  });
  return digest;
}

bool is_beyond_repair(const Trainer& trainer, const Group& world) {
  return on_any_rank(!trainer.has_finite_state(), world, "state is finite");
}

// With a loss scale, later steps may recover from this. Below 1, the scale is not what overflows.
bool last_step_diverged(const Training& training, const Trainer& trainer) {
  if (training.steps.empty()) return false;
  const StepResult& last = training.steps.back().result;
  return last.diverged() || (last.skipped && trainer.optimizer().loss_scale() < 1);
}

std::optional<Training> train_rank(const Job& job, const Layout& layout,
                                   const TrainOptions& options, const Group& world) {
  std::optional<Saver> saver;
  if (!options.save.empty()) saver.emplace(options.save, options.overwrite, options.resume, world);
  Trainer trainer(job, layout, world);
  Training training;
  if (options.resume) {
    options.resume->restore(trainer, world);
    training.first_step = options.resume->info().step;
  }

  // The last update may have left weights that are finite, but too large to compute with. So before
  // they replace a checkpoint, they must give a finite loss on the next batch.
  const auto has_diverged = [&] {
    return is_beyond_repair(trainer, world) || last_step_diverged(training, trainer) ||
           (saver && on_any_rank(saver->would_replace(), world, "replaces a checkpoint") &&
            !std::isfinite(trainer.step(training.steps_done(), Tracer(), Phase::forward).loss));
  };
  std::int64_t saved_at = -1;
  const auto save = [&] {
    saved_at = training.steps_done();
    if (world.is_main() && options.on_save) options.on_save();
    training.saved = saver.value().save(
        {job.model.config, saved_at, options.settings, training.diverged}, trainer);
  };
  // A signal reaches ranks at different moments, or only some of them.
  while (training.steps_done() < options.steps &&
         !on_any_rank(options.should_stop && options.should_stop(), world, "stop")) {
    training.steps.push_back(timed_step(trainer, training.steps_done()));
    if (world.is_main() && options.on_step) options.on_step(training);
    if (!saver || options.save_every == 0 || training.steps_done() % options.save_every != 0)
      continue;
    if (is_beyond_repair(trainer, world)) break;
    if (!has_diverged()) save();
  }
  if (saved_at != training.steps_done()) {
    training.diverged = has_diverged();
    if (saver) save();
  }

  training.digest = state_digest(trainer, world);
  training.loss_scale = trainer.optimizer().loss_scale();
  return world.is_main() ? std::optional(std::move(training)) : std::nullopt;
}

}  // namespace

std::optional<Training> train(const Job& job, const Layout& layout, const TrainOptions& options) {
  validate(layout, job.model.config);
  return run_ranks(
      layout.ranks(), [&](const Group& world) { return train_rank(job, layout, options, world); },
      options.run)[0];
}

}  // namespace goldshard
