#include <cmath>
#include <iostream>
#include <set>

#include "cli/command.hpp"
#include "cli/explain_report.hpp"
#include "cli/job_options.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/file.hpp"
#include "model/weights/weight_folder.hpp"

namespace goldshard::cli {
namespace {

class ExplainCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {
        "explain", "Show what each rank holds and sends in one training step",
        "  goldshard explain --tp 2\n"
        "  goldshard explain --model path/to/gpt2 --tp 4 --sp --dp 2 --batch 2\n"
        "  goldshard explain --pp 3 --micro-batches 6 --trace step.json    for Perfetto\n"
        "  goldshard explain --count --model config.json --dtype bf16 --batch 512 --seq 8192 \\\n"
        "      --dp 512 --zero 3 --tflops 600 --html step.html"};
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
    flags.path("--html", "FILE", html_,
               "Also draw the ranks, their shards, memory and the pipeline on a web page");
    flags.toggle("--count", counts_, "Count the step without running it, for a model of any size");
    constexpr Bounds<double> rates{1e-3, 1e9};
    flags
        .number("--tflops", cluster_.tflops, rates,
                "With --count, give seconds: the TFLOP/s that a device reaches in matrix products")
        .default_text = "";
    flags.number("--link", cluster_.link, rates, "The GB/s that a device sends within its node");
    flags.number("--network", cluster_.network, rates,
                 "The GB/s that a device sends to other nodes");
    flags.number("--node-size", cluster_.node_size, {1}, "The devices in a node");
  }

  [[nodiscard]] Paths paths() const override {
    return {
        options_.inputs(),
        {{"--trace", trace_, R"({"traceEvents":)"}, {"--html", html_, "<title>goldshard explain"}}};
  }

  Exit run(const Flags& flags) override {
    const ScopedOpThreads threads(options_.threads);
    check_combination(flags);
    const std::string name = printable(options_.model);
    std::error_code ignored;
    if (counts_ && !built_in_config(options_.model) &&
        std::filesystem::is_directory(options_.model, ignored))
      options_.model = snapshot_of(options_.model) / "config.json";  // The weights may be absent.
    const Job job = options_.open(flags);
    const Layout& layout = options_.layout;
    if (!counts_) require_memory(job);
    std::optional<OutputFile> trace;  // Opened first, so that a bad path costs no step.
    std::optional<OutputFile> page;
    if (flags.given("--trace")) trace.emplace(trace_);
    if (flags.given("--html")) page.emplace(html_);

    const Shape batch = options_.batch_shape(job);
    Explanation step{
        *job.model.config.graph,
        layout,
        batch,
        text(name, " in ", job.recipe.precision(), " on ", to_string(layout), ": one step on ",
             batch[0], " x ", batch[1], counts_ ? " tokens, counted." : " tokens."),
        counts_,
        ranks_of(job, batch)};
    if (flags.given("--tflops")) step.forecast = forecast(step.ranks, layout, cluster_);
    if (trace) write(*trace, timeline(step.ranks));
    if (page) write(*page, html_report(step));

    std::optional<std::int64_t> peak;
    if (!counts_) peak = std::llround(estimate_memory(Workload::train, job, batch, layout));
    if (options_.json) {
      print_json(step, peak);
    } else {
      std::cout << report(step);
      if (peak)
        std::cout << text("\nWith activations, training like this needs about ", in_bytes(*peak),
                          " for all ranks together.\n");
    }
    return Exit::success;
  }

 private:
  void check_combination(const Flags& flags) const {
    if (counts_ && flags.given("--trace"))
      refuse("--trace records a run, and --count makes none; --html draws a counted timeline");
    if (!counts_ && flags.given("--tflops")) refuse("--tflops needs --count");
    for (const char* flag : {"--link", "--network", "--node-size"}) {
      if (flags.given(flag) && !flags.given("--tflops"))
        refuse(flag, " needs --count and --tflops");
    }
  }

  void require_memory(const Job& job) const {
    try {
      options_.require_memory(Workload::train, job, options_.layout);
    } catch (const InputError& error) {
      refuse(error.what(), "; --count explains a step without running it");
    }
  }

  [[nodiscard]] std::vector<ExplainedRank> ranks_of(const Job& job, const Shape& batch) const {
    StatusLine status;
    status.show(counts_ ? "counting" : "running one step");
    return counts_ ? count(job, batch, options_.layout) : explain(job, options_.layout);
  }

  static void write(OutputFile& file, const std::string& contents) {
    file.write(0, contents.data(), std::ssize(contents));
    file.commit();
  }

  JobOptions options_;
  std::filesystem::path trace_;
  std::filesystem::path html_;
  bool counts_ = false;
  Cluster cluster_;
};

}  // namespace

std::unique_ptr<Command> explain_command() {
  return std::make_unique<ExplainCommand>();
}

}  // namespace goldshard::cli
