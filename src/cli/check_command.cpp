#include <algorithm>
#include <iostream>

#include "cli/check_report.hpp"
#include "cli/command.hpp"
#include "cli/job_options.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

class CheckCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"check", "Train a model dense and sharded, and compare every bit",
            "  goldshard check                          a sweep of layouts on a built-in model\n"
            "  goldshard check --tp 3 --sp --dp 2 --pp 2 --dtype bf16\n"
            "  goldshard check --tp 2 --reduction rounded    see what real systems change\n"
            "  goldshard check --model path/to/gpt2 --tp 4 --dp 2 --steps 2 --batch 2 --seq 64"};
  }

  void declare(Flags& flags) override { options_.declare(flags); }

  Exit run(const Flags& flags) override {
    const ScopedOpThreads threads(options_.threads);
    const Job job = options_.open(flags);
    // A sweep changes the number of ranks, which only threads can do.
    if (!gives_layout(flags) && options_.backend == "threads") return conclude(job, sweep(job));
    options_.require_memory(Workload::check, job, options_.layout);
    const std::optional<CheckResult> result = check_layout(job, options_.layout);
    return result ? conclude(job, *result) : Exit::success;
  }

 private:
  [[nodiscard]] std::optional<CheckResult> check_layout(const Job& job,
                                                        const Layout& layout) const {
    StatusLine status;
    const auto show = [&](std::int64_t done) {
      status.count(done, options_.steps, text("steps compared at ", to_string(layout)));
    };
    if (options_.backend == "threads") show(0);
    return check(job, layout, {options_.steps, options_.run_options(), show});
  }

  [[nodiscard]] Sweep sweep(const Job& job) const {
    std::vector<Layout> layouts{{.tp = 2},
                                {.tp = 3, .sequence_parallel = true},
                                {.dp = 4},
                                {.pp = 2, .micro_batches = 3},
                                {.tp = 2, .dp = 2, .pp = 2},
                                {.dp = 2,
                                 .zero = 3,
                                 .cp = 2,
                                 .ep = job.model.config.graph->experts > 0 ? 4 : 1,
                                 .recompute = true}};
    for (Layout& layout : layouts) {
      layout.tp =
          static_cast<int>(std::min<std::int64_t>(layout.tp, job.model.config.graph->heads));
      layout.reduction = options_.layout.reduction;
      options_.require_memory(Workload::check, job, layout);
    }
    const Layout contrast{.tp = layouts[0].tp, .dp = 2, .reduction = Reduction::rounded};
    // One head leaves tensor parallelism nothing to split.
    std::erase_if(layouts, [](const Layout& layout) { return layout.ranks() == 1; });
    Sweep result;
    for (const Layout& layout : layouts)
      result.layouts.push_back(check_layout(job, layout).value());
    if (options_.layout.reduction == Reduction::exact)
      result.contrast = check_layout(job, contrast);
    return result;
  }

  template <class Result>
  [[nodiscard]] Exit conclude(const Job& job, const Result& result) const {
    if (options_.json) {
      print_json(result);
    } else {
      const Shape batch = job.batches(0).input_ids.shape();
      std::cout << text(printable(options_.model), " in ", job.recipe.precision(), ": ",
                        options_.steps, options_.steps == 1 ? " step" : " steps", " of AdamW on ",
                        batch[0], " x ", batch[1], " tokens.\n", report(result));
    }
    return result.status() == Status::pass ? Exit::success : Exit::disagreement;
  }

  JobOptions options_;
};

}  // namespace

std::unique_ptr<Command> check_command() {
  return std::make_unique<CheckCommand>();
}

}  // namespace goldshard::cli
