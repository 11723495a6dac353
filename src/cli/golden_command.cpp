#include <iostream>

#include "cli/command.hpp"
#include "cli/job_options.hpp"
#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "verify/golden.hpp"

namespace goldshard::cli {
namespace {

class GoldenCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"golden", "Write every tensor of a training step, for `compare`",
            "  goldshard golden --out golden --tp 2 --dp 2 --dtype bf16\n"
            "  goldshard golden --out golden --model path/to/gpt2 --tokens batch.json"};
  }

  void declare(Flags& flags) override {
    flags.path("--out", "DIR", folder_, "The golden folder to write").required = true;
    options_.steps = 1;
    options_.declare(flags);
  }

  Exit run(const Flags& flags) override {
    const ScopedOpThreads threads(options_.threads);
    const Job job = options_.open(flags);
    options_.require_memory(Workload::golden, job, options_.layout);
    const std::optional<GoldenSummary> summary = write_golden(
        job, options_.layout, {folder_, options_.model, options_.steps, options_.run_options()});
    if (summary) print(*summary);
    return Exit::success;
  }

 private:
  void print(const GoldenSummary& summary) const {
    const Manifest& manifest = summary.manifest;
    if (options_.json) {
      print_json({{"out", folder_.string()},
                  {"tensors", manifest.tensors.size()},
                  {"ranks", manifest.layout.ranks()},
                  {"loss", json_number(summary.loss)},
                  {"grad_norm", json_number(summary.grad_norm)}});
      return;
    }
    const std::string folder = printable(folder_.string());
    std::cout << text("Wrote ", with_commas(std::ssize(manifest.tensors)), " tensors of step ",
                      manifest.steps, " of ", printable(manifest.model), " in ",
                      manifest.recipe.dtype, " (", to_string(manifest.layout), ") to ", folder,
                      ".\nThe loss is ", fixed(summary.loss, 6), " and the gradient norm ",
                      fixed(summary.grad_norm, 6),
                      ".\nDump the same step from your own code, then run: goldshard compare ",
                      folder, " DUMP\n");
  }

  std::filesystem::path folder_;
  JobOptions options_;
};

}  // namespace

std::unique_ptr<Command> golden_command() {
  return std::make_unique<GoldenCommand>();
}

}  // namespace goldshard::cli
