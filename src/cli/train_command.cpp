#include <iostream>

#include "cli/command.hpp"
#include "cli/resume.hpp"
#include "cli/stop_signals.hpp"
#include "cli/terminal.hpp"
#include "cli/train_report.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

class TrainCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"train", "Train on any split; stop, and resume on another with the same bits",
            "  goldshard train --text book.txt --steps 300 --tp 2 --save run\n"
            "  goldshard train --resume run --steps 600 --dp 3 --pp 2 --save run\n"
            "Ctrl-C stops after the current step, and saves if --save was given."};
  }

  void declare(Flags& flags) override {
    flags.path("--save", "DIR", train_.save, "Write a checkpoint at the end");
    flags.number("--save-every", train_.save_every, {1}, "And every N steps").default_text = "off";
    flags.toggle("--overwrite", train_.overwrite, "Let --save replace another run's checkpoint");
    flags.path("--resume", "DIR", resume_, "Go on from a checkpoint, with its options");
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
      print_json(*training, plan);
    } else {
      std::cout << text(printable(train_.resume ? resume_.string() : options_.model), " in ",
                        job.recipe.precision(), ": AdamW on ", batch[0], " x ", batch[1],
                        " tokens (", to_string(options_.layout), ").\n", report(*training, plan));
    }
    return training->diverged ? Exit::disagreement : Exit::success;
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
