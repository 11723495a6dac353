#include "train/check.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/core/threads.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/meter.hpp"
#include "core/text.hpp"
#include "train/trainer.hpp"

namespace goldshard {
namespace {

// A trainer, and what it has cost so far.
class MeasuredTrainer {
 public:
  MeasuredTrainer(const Job& job, const Layout& layout, const Group& world)
      : world_(world), trainer_(load(job, layout)) {}

  StepResult step(std::int64_t number, Trace& trace) {
    barrier(world_);  // So that waiting for the dense run is not timed.
    const auto start = std::chrono::steady_clock::now();
    const std::int64_t flops = matmul_flops();
    const Traffic traffic = world_.traffic();
    const Metered metered(meter_);
    const StepResult result = trainer_.step(number, &trace);
    usage_.matmul_flops += matmul_flops() - flops;
    usage_.sent_bytes += world_.traffic().sent_bytes - traffic.sent_bytes;
    usage_.exchanged_bytes += world_.traffic().exchanged_bytes - traffic.exchanged_bytes;
    barrier(world_);
    seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return result;
  }

  [[nodiscard]] const Trainer& trainer() const { return trainer_; }
  [[nodiscard]] double seconds() const { return seconds_; }

  // Of every rank. Collective.
  [[nodiscard]] std::vector<RankUsage> usage() const {
    RankUsage mine = usage_;
    mine.parameter_bytes = trainer_.parameter_bytes();
    mine.optimizer_bytes = trainer_.optimizer_bytes();
    mine.peak_bytes = meter_->peak();
    const Tensor all =
        all_gather(Tensor::from_bytes({sizeof(mine)}, DType::u8, &mine, sizeof(mine)), world_);
    std::vector<RankUsage> ranks(world_.size());
    std::memcpy(static_cast<void*>(ranks.data()), all.buffer().data.get(), all.byte_count());
    return ranks;
  }

 private:
  [[nodiscard]] Trainer load(const Job& job, const Layout& layout) const {
    const Metered metered(meter_);
    return {job, layout, world_};
  }

  Group world_;
  std::shared_ptr<MemoryMeter> meter_ = std::make_shared<MemoryMeter>();
  Trainer trainer_;
  RankUsage usage_;
  double seconds_ = 0;
};

// Runs that give only NaNs, zeros or the weights that they started with agree whatever is wrong.
std::string gap_in(const std::vector<StepResult>& steps, const Trainer& dense) {
  const auto diverged = std::find_if(steps.begin(), steps.end(),
                                     [](const StepResult& step) { return step.diverged(); });
  if (diverged != steps.end() || !dense.has_finite_state()) {
    return text("the run diverged in step ", std::min(diverged + 1, steps.end()) - steps.begin(),
                ", and values that are not finite hide any difference; lower --lr, widen --dtype, ",
                "or check the weights and --eps");
  }
  return why_nothing_was_learnt(steps);
}

bool differs_from_dense(const Layout& layout, std::int64_t rows) {
  return layout.ranks() > 1 || (layout.micro_batches > 1 && rows > 1) || layout.recompute;
}

}  // namespace

std::optional<CheckResult> check(const Job& job, const Layout& layout,
                                 const CheckOptions& options) {
  validate(layout, job.model.config);
  const int all_threads = op_threads();
  const auto run_rank = [&](const Group& world) -> std::optional<CheckResult> {
    MeasuredTrainer sharded(job, layout, world);
    // Rank 0 also runs the dense model, on a group of its own, while the others wait for it.
    std::optional<MeasuredTrainer> dense;
    if (world.is_main()) dense.emplace(job, Layout{}, Group());

    CheckResult result{.layout = layout};
    std::vector<StepResult> steps;
    for (std::int64_t step = 0; step < options.steps; ++step) {
      Trace mine;
      result.losses.push_back(sharded.step(step, mine).loss);
      const ScopedOpThreads threads(all_threads);
      Trace expected;
      if (dense) steps.push_back(dense->step(step, expected));
      result.comparison.add_step(expected, mine, world);
      if (dense && options.on_step) options.on_step(step + 1);
    }
    result.ranks = sharded.usage();
    if (!dense) return std::nullopt;
    result.gap = differs_from_dense(layout, job.batches(0).input_ids.size(0))
                     ? gap_in(steps, dense->trainer())
                     : "nothing is split, so the dense run was compared with itself; give --tp, "
                       "--dp, --pp or --cp above 1";
    result.dense = dense->usage()[0];
    result.dense_seconds = dense->seconds();
    result.sharded_seconds = sharded.seconds();
    return result;
  };
  return run_ranks(layout.ranks(), run_rank, options.run)[0];
}

}  // namespace goldshard
