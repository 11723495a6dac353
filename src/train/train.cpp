#include "train/train.hpp"

#include <chrono>

#include <goldshard/comm/collectives.hpp>

namespace goldshard {
namespace {

// A signal reaches ranks at different moments, or only some of them.
bool any_rank_wants_to_stop(const TrainOptions& options, const Group& world) {
  const Tensor mine = full({}, options.should_stop && options.should_stop() ? 1 : 0, DType::i32);
  return all_reduce(mine, world, {.op = ReduceOp::max, .tag = "stop"}).item() != 0;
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

std::optional<Training> train_rank(const Job& job, const Layout& layout,
                                   const TrainOptions& options, const Group& world) {
  const bool saves = !options.save.empty();
  const auto claim = saves && world.is_main() ? claim_for_saving(options.save) : nullptr;
  Trainer trainer(job, layout, world);
  Training training;
  if (options.resume) {
    options.resume->restore(trainer, world);
    training.first_step = options.resume->info().step;
  }

  std::int64_t saved_at = -1;
  const auto save = [&](bool interrupted) {
    if (!saves || saved_at == training.steps_done()) return;
    saved_at = training.steps_done();
    if (world.is_main() && options.on_save) options.on_save();
    save_checkpoint(
        {options.save, job.model.config, saved_at, options.settings, interrupted, claim}, trainer,
        world);
  };
  while (training.steps_done() < options.steps && !any_rank_wants_to_stop(options, world)) {
    training.steps.push_back(timed_step(trainer, training.steps_done()));
    if (world.is_main() && options.on_step) options.on_step(training);
    if (options.save_every > 0 && training.steps_done() % options.save_every == 0) save(false);
  }
  save(training.steps_done() < options.steps);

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
