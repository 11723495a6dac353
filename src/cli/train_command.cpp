#include <algorithm>
#include <cmath>
#include <iostream>
#include <span>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/resume.hpp"
#include "cli/terminal.hpp"
#include "core/table.hpp"
#include "core/text.hpp"
#include "io/cleanup.hpp"
#include "train/train.hpp"

namespace goldshard::cli {
namespace {

// What a run set out to do.
struct TrainPlan {
  std::int64_t steps;
  std::int64_t tokens_per_step;
};

double mean_seconds(std::span<const TrainedStep> steps) {
  double total = 0;
  for (const TrainedStep& step : steps) total += step.seconds;
  return total / static_cast<double>(steps.size());
}

std::string speed(const TrainPlan& plan, double seconds_per_step) {
  return with_commas(std::llround(static_cast<double>(plan.tokens_per_step) / seconds_per_step)) +
         " tokens/s";
}

// The first step, the last, and about ten round numbers between them.
std::string loss_table(const Training& training) {
  const std::int64_t count = std::ssize(training.steps);
  std::int64_t stride = 1;
  for (int i = 0; count / stride > 12; ++i) stride = i % 3 == 1 ? stride * 5 / 2 : stride * 2;
  std::vector<Row> rows{{"step", "loss", "grad norm"}};
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t number = training.first_step + i + 1;
    if (i != 0 && i != count - 1 && number % stride != 0) continue;
    const StepResult& result = training.steps[i].result;
    rows.push_back({with_commas(number), fixed(result.loss, 4),
                    result.skipped ? "overflow" : fixed(result.grad_norm, 4)});
  }
  return table(rows, "rrr");
}

std::int64_t skipped_steps(const Training& training) {
  return std::count_if(training.steps.begin(), training.steps.end(),
                       [](const TrainedStep& step) { return step.result.skipped; });
}

// Why a run that went to its end has trained nothing. Empty if it has.
std::string why_idle(const Training& training, const TrainPlan& plan) {
  std::vector<StepResult> steps(training.steps.size());
  std::transform(training.steps.begin(), training.steps.end(), steps.begin(),
                 std::mem_fn(&TrainedStep::result));
  return steps.empty() || training.steps_done() < plan.steps ? "" : why_nothing_was_learnt(steps);
}

// "[#####...............] 75/300  loss 3.1416  12,345 tokens/s  4 s left".
std::string progress_line(const Training& training, const TrainPlan& plan) {
  constexpr std::size_t cells = 20;
  constexpr std::size_t recent = 20;
  const double seconds =
      mean_seconds(std::span(training.steps).last(std::min(recent, training.steps.size())));
  const auto done = static_cast<double>(training.steps_done());
  const auto all = static_cast<double>(plan.steps);
  const auto filled = static_cast<std::size_t>(cells * done / all);
  return text("[", std::string(filled, '#'), std::string(cells - filled, '.'), "] ",
              training.steps_done(), "/", plan.steps, "  loss ",
              fixed(training.steps.back().result.loss, 4), "  ", speed(plan, seconds), "  ",
              duration(seconds * (all - done)), " left");
}

std::string text_report(const Training& training, const TrainPlan& plan) {
  std::string out;
  if (training.steps.empty()) {
    out += text("No step was run; ", training.first_step, " were done before.\n");
  } else {
    const double seconds = mean_seconds(training.steps);
    out += text("\n", loss_table(training), "\nTook ",
                duration(seconds * static_cast<double>(training.steps.size())), ", at ",
                speed(plan, seconds), ".\n");
  }
  if (const std::int64_t skipped = skipped_steps(training); skipped > 0) {
    out += text("Steps skipped for an overflow: ", skipped, ". The loss scale is now ",
                training.loss_scale, ".\n");
  }
  if (training.steps_done() < plan.steps) {
    out += text(training.diverged ? "Stopped" : "Interrupted", " after step ",
                training.steps_done(), " of ", plan.steps, ".\n");
  }
  out += text("Digest of the weights and optimizer state: ", training.digest.hex(), "\n");
  if (!training.saved.empty()) out += text("Saved to ", printable(training.saved.string()), "\n");
  if (!training.diverged) {
    const std::string reason = why_idle(training, plan);
    return reason.empty() ? out : text(out, "Nothing was trained: ", reason, ".\n");
  }
  return text(out, "The run has diverged: its loss, gradients or weights are not finite. ",
              "Try a lower --lr, or a wider --dtype.\n",
              training.saved.empty() ? "" : "Its last state has replaced no checkpoint.\n");
}

// The lists have an entry for each step of this run, with the loss from before its update.
// "interrupted" means that it stopped short for any reason. The loss scale is that at the end.
Json to_json(const Training& training, const TrainPlan& plan) {
  std::vector<double> losses;
  std::vector<double> norms;
  std::vector<double> seconds;
  for (const TrainedStep& step : training.steps) {
    losses.push_back(step.result.loss);
    norms.push_back(step.result.grad_norm);
    seconds.push_back(step.seconds);
  }
  return {{"first_step", training.first_step},
          {"step", training.steps_done()},
          {"interrupted", training.steps_done() < plan.steps},
          {"diverged", training.diverged},
          {"saved", training.saved.empty() ? Json() : Json(training.saved.string())},
          {"loss", json_numbers(losses)},
          {"grad_norm", json_numbers(norms)},
          {"step_seconds", seconds},
          {"skipped", skipped_steps(training)},
          {"loss_scale", training.loss_scale},
          {"digest", training.digest.hex()}};
}

class TrainCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"train",
            "Train a model. A checkpoint resumes on any sharding, with bitwise identical results",
            "  goldshard train --text book.txt --steps 300 --tp 2 --save run\n"
            "  goldshard train --resume run --steps 600 --dp 3 --pp 2 --save run\n"
            "Ctrl-C stops after the current step, and saves if --save was given."};
  }

  void declare(Flags& flags) override {
    flags.path("--save", "DIR", train_.save, "Write a checkpoint at the end");
    flags.number("--save-every", train_.save_every, {1}, "Also write it every N steps")
        .default_text = "off";
    flags.toggle("--overwrite", train_.overwrite, "Let --save replace another run's checkpoint");
    flags.path("--resume", "DIR", resume_,
               "Resume from a checkpoint, with the options that it was trained with");
    options_.declare(flags);
  }

  [[nodiscard]] Paths paths() const override {
    Paths named{options_.inputs(), {{"--save", train_.save}}};
    if (std::error_code absent; std::filesystem::equivalent(resume_, train_.save, absent)) {
      // A run may replace the checkpoint that it continues, and reads no weights of --model.
      std::erase_if(named.inputs, [](const NamedPath& each) { return each.option == "--model"; });
    } else {
      named.inputs.push_back({"--resume", resume_});
    }
    return named;
  }

  Exit run(const Flags& flags) override {
    for (const char* name : {"--save-every", "--overwrite"}) {
      if (flags.given(name) && !flags.given("--save")) refuse(name, " needs --save");
    }
    const ScopedOpThreads threads(options_.threads);
    if (!resume_.empty()) train_.resume.emplace(resume_);
    const Job job =
        train_.resume ? resume_job(*train_.resume, options_, flags) : options_.open(flags);
    options_.require_memory(Workload::train, job, options_.layout);
    if (!train_.save.empty()) train_.settings = settings_of(options_);

    const Shape batch = job.batches(0).input_ids.shape();
    const TrainPlan plan{options_.steps, numel(batch)};
    const std::optional<Training> training = train_with_progress(job, plan);
    if (!training) return Exit::success;
    if (options_.json) {
      print_json(to_json(*training, plan));
    } else {
      std::cout << text(printable(train_.resume ? resume_.string() : options_.model), " in ",
                        job.recipe.precision(), ": AdamW on ", batch[0], " x ", batch[1],
                        " tokens (", to_string(options_.layout), ").\n",
                        text_report(*training, plan));
    }
    return training->diverged || !why_idle(*training, plan).empty() ? Exit::disagreement
                                                                    : Exit::success;
  }

 private:
  [[nodiscard]] std::optional<Training> train_with_progress(const Job& job,
                                                            const TrainPlan& plan) const {
    StatusLine status;
    TrainOptions options = train_;
    options.steps = plan.steps;
    options.run = options_.run_options();
    options.should_stop = stop_was_requested;
    options.on_step = [&](const Training& so_far) { status.show(progress_line(so_far, plan)); };
    options.on_save = [&] { status.show(text("Saving to ", options.save.string())); };
    catch_stop_signals();
    return train(job, options_.layout, options);
  }

  JobOptions options_;
  TrainOptions train_;
  std::filesystem::path resume_;
};

}  // namespace

std::unique_ptr<Command> train_command() {
  return std::make_unique<TrainCommand>();
}

}  // namespace goldshard::cli
