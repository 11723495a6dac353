#include <cmath>
#include <iostream>
#include <set>

#include "cli/command.hpp"
#include "cli/explain_report.hpp"
#include "cli/job_options.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/file.hpp"

namespace goldshard::cli {
namespace {

class ExplainCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"explain", "Show what each rank holds and sends in one training step",
            "  goldshard explain --tp 2\n"
            "  goldshard explain --model path/to/gpt2 --tp 4 --sp --dp 2 --batch 2\n"
            "  goldshard explain --pp 3 --micro-batches 6 --trace step.json    for Perfetto"};
  }

  void declare(Flags& flags) override {
    options_.declare(flags);
    // It is one step, on threads, and no value is shown.
    const std::set<std::string> pointless{
        "--steps", "--backend",      "--timeout", "--seed",    "--text",     "--lr",   "--betas",
        "--eps",   "--weight-decay", "--clip",    "--dropout", "--no-decay", "--harsh"};
    std::erase_if(flags.all(), [&](const Flag& flag) { return pointless.contains(flag.name); });
    flags.path("--trace", "FILE", trace_,
               "Write a timeline for Perfetto, with a track for each rank");
  }

  [[nodiscard]] Paths paths() const override {
    return {options_.inputs(), {{"--trace", trace_, R"({"traceEvents":)"}}};
  }

  Exit run(const Flags& flags) override {
    const ScopedOpThreads threads(options_.threads);
    const Job job = options_.open(flags);
    options_.require_memory(Workload::train, job, options_.layout);
    std::optional<OutputFile> file;  // Opened first, so that a bad path costs no step.
    if (flags.given("--trace")) file.emplace(trace_);

    const Explanation ranks = run_step(job);
    if (file) {
      const std::string contents = timeline(ranks);
      file->append(contents.data(), std::ssize(contents));
      file->commit();
    }
    const Shape batch = job.batches(0).input_ids.shape();
    const std::int64_t peak_bytes =
        std::llround(estimate_memory(Workload::train, job, batch, options_.layout));
    if (options_.json) {
      print_json(ranks, options_.layout, peak_bytes);
    } else {
      std::cout << text(printable(options_.model), " in ", job.recipe.precision(), " on ",
                        to_string(options_.layout), ": one step on ", batch[0], " x ", batch[1],
                        " tokens.\n", report(ranks, options_.layout),
                        "\nWith activations, training like this needs about ", in_bytes(peak_bytes),
                        " for all ranks together.\n");
    }
    return Exit::success;
  }

 private:
  [[nodiscard]] Explanation run_step(const Job& job) const {
    StatusLine status;
    status.show("running one step");
    return explain(job, options_.layout);
  }

  JobOptions options_;
  std::filesystem::path trace_;
};

}  // namespace

std::unique_ptr<Command> explain_command() {
  return std::make_unique<ExplainCommand>();
}

}  // namespace goldshard::cli
