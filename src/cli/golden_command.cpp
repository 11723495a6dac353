#include <iostream>

#include "cli/command.hpp"
#include "cli/job_options.hpp"
#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "compare/selection.hpp"
#include "core/text.hpp"
#include "golden/golden.hpp"

namespace goldshard::cli {
namespace {

class GoldenCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"golden",
            "Write golden values, the reference tensors of a training step, for `compare`",
            "  goldshard golden --out golden --tp 2 --dp 2 --dtype bf16\n"
            "  goldshard golden --out golden --model path/to/gpt2 --tokens batch.json"};
  }

  void declare(Flags& flags) override {
    flags.path("--out", "DIR", folder_, "The golden folder to write").required = true;
    flags.choice(
        "--until", selection_.until,
        {{"forward", Phase::forward}, {"backward", Phase::backward}, {"update", Phase::update}},
        "Stop after the loss, after grad_norm, or after the whole step");
    flags.add({"--only", "GLOB,GLOB",
               "Write only the tensors that match, and those that compare needs to judge them",
               [this](const std::string& list) { selection_.only = split_list(list); }});
    options_.steps = 1;
    options_.declare(flags);
  }

  [[nodiscard]] Paths paths() const override { return {options_.inputs(), {{"--out", folder_}}}; }

  Exit run(const Flags& flags) override {
    const ScopedOpThreads threads(options_.threads);
    const Job job = options_.open(flags);
    const Layout& layout = options_.layout;
    const Shape batch = options_.batch_shape(job);
    const GoldenWork work{selection_.until, options_.steps > 1, !is_dense(layout)};
    const SelectedNames names = select_names(job, selection_);
    options_.require_memory(estimate_golden(work, job, batch, layout), layout,
                            estimate_disk(job, batch, layout, names.kept));
    const std::optional<GoldenSummary> summary = write(job, names);
    if (summary) print(*summary);
    return Exit::success;
  }

 private:
  [[nodiscard]] std::optional<GoldenSummary> write(const Job& job,
                                                   const SelectedNames& names) const {
    StatusLine status;
    const auto show = [&](std::size_t done, std::size_t all) {
      status.count(static_cast<std::int64_t>(done), static_cast<std::int64_t>(all), "tensors made");
    };
    return write_golden(
        job, options_.layout, names,
        {folder_, options_.model, options_.steps, options_.run_options(), selection_, show});
  }

  void print(const GoldenSummary& summary) const {
    const Manifest& manifest = summary.manifest;
    const bool has_norm = selection_.until != Phase::forward;
    if (options_.json) {
      print_json({{"out", folder_.string()},
                  {"tensors", manifest.tensors.size()},
                  {"ranks", manifest.layout.ranks()},
                  {"loss", json_number(summary.loss)},
                  {"grad_norm", has_norm ? json_number(summary.grad_norm) : Json()}});
      return;
    }
    const std::string folder = printable(folder_.string());
    std::cout << text("Wrote ", with_commas(std::ssize(manifest.tensors)), " tensors of step ",
                      manifest.steps, " of ", printable(manifest.model), " in ",
                      manifest.recipe.precision(), " (", to_string(manifest.layout), ") to ",
                      folder, ".\nThe loss is ", fixed(summary.loss, 6),
                      has_norm ? " and the gradient norm " + fixed(summary.grad_norm, 6) : "",
                      ".\nDump the same step from your own code, then run: goldshard compare ",
                      folder, " DUMP\n");
  }

  std::filesystem::path folder_;
  JobOptions options_;
  Selection selection_;
};

}  // namespace

std::unique_ptr<Command> golden_command() {
  return std::make_unique<GoldenCommand>();
}

}  // namespace goldshard::cli
