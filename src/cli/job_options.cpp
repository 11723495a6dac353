#include "cli/job_options.hpp"

#include <algorithm>
#include <iostream>

#include "cli/launcher.hpp"
#include "core/text.hpp"
#include "train/option_table.hpp"

namespace goldshard::cli {
namespace {

// On standard error, from one process of a launched job.
void print_warning(const std::string& line) {
  if (launched_rank() == 0) std::cerr << "goldshard: warning: " + line + "\n";
}

bool matches_any(const std::string& pattern, const graph::Graph& model) {
  return std::any_of(model.weights.begin(), model.weights.end(),
                     [&](const graph::Weight& weight) { return matches(pattern, weight.name); });
}

// One list may serve several architectures, so a pattern may be idle. It is a slip if all are, or
// if it is a part of some name, as "bias" is.
void check_no_decay(const std::vector<std::string>& patterns, const graph::Graph& model) {
  const auto is_used = [&](const std::string& pattern) { return matches_any(pattern, model); };
  const bool any_is_used = std::any_of(patterns.begin(), patterns.end(), is_used);
  for (const std::string& pattern : patterns) {
    if (is_used(pattern)) continue;
    const std::string remark =
        text("--no-decay ", excerpt(pattern), " matches no parameter; a pattern must ",
             "match a whole name, such as ", model.weights.back().name);
    if (!any_is_used || is_used("*" + pattern + "*")) refuse(remark);
    print_warning(remark);
  }
}

}  // namespace

void JobOptions::declare(Flags& flags) {
  declare_for_inference(flags);
  declare_for_training(flags);
}

void JobOptions::declare_for_training(Flags& flags) {
  constexpr Bounds<std::int64_t> batch_sizes{1, 1 << 24};
  flags.begin_group("Data");
  flags.path("--tokens", "FILE", batches.tokens,
             "Use this batch of token ids in every step: safetensors, .npy, JSON or text");
  flags.path("--text", "FILE", batches.text,
             "Use this file's bytes as token ids, with new random windows in each step");
  flags.number("--batch", batches.batch, batch_sizes,
               "Sequences in the global batch, unless --tokens is given");
  flags.number("--seq", batches.seq, batch_sizes, "Tokens in a sequence, unless --tokens is given");
  flags.toggle("--harsh", batches.harsh,
               "Draw extreme random weights and batches, to expose bugs that ordinary ones hide");
  flags.begin_group("Training");
  flags.number("--steps", steps, {1}, "Number of training steps");
  declare_training_options(flags, recipe);
  flags.end_group();
}

void JobOptions::declare_for_inference(Flags& flags) {
  flags.begin_group("Model");
  flags.word("--model", "M", model,
             "A built-in model (tiny-llama, tiny-gpt2 or tiny-moe), a Hugging Face folder, or a "
             "config.json for random weights");
  flags.add({"--layers", "N", "Keep only the model's first N blocks",
             [this](const std::string& digits) { layers = parse_integer(digits, {1}); }, "all"});
  declare_model_options(flags, recipe);
  flags.begin_group("Parallelism");
  declare_layout_options(flags, layout);
  flags.begin_group("Running");
  flags.word("--backend", "NAME", backend,
             "How ranks communicate: threads, mpi (under mpirun), nccl or mpi+nccl");
  flags.number("--timeout", timeout_seconds, {1},
               "How many seconds a rank waits for one that is stuck");
  flags
      .number("--threads", threads, {1, 1024},
              "Threads for all ranks together. Results do not depend on it")
      .default_text = "all cores";
  memory.declare(flags);
  flags.toggle("--json", json, "Print one JSON object instead of text");
  flags.end_group();
}

std::vector<NamedPath> JobOptions::inputs() const {
  return {{"--model", built_in_config(model) ? "" : model},
          {"--tokens", batches.tokens},
          {"--text", batches.text}};
}

Job JobOptions::open(const Flags& flags) {
  std::error_code ignored;
  if (batches.harsh && std::filesystem::is_directory(model, ignored)) {
    print_warning(
        "--harsh leaves a folder's weights as they are; give its config.json as --model for harsh "
        "ones");
  }
  const ModelSource source = model_source();
  check_no_decay(recipe.no_decay, *source.config.graph);
  if (!flags.given("--router-loss")) recipe.router_loss = source.config.router_loss;
  return open(flags, source);
}

Job JobOptions::open(const Flags& flags, const ModelSource& source) const {
  if (flags.given("--scale-rule") &&
      recipe.linear_format.value_or(LinearFormat::fp8) == LinearFormat::fp8)
    refuse("--scale-rule is for the blocks of --linear-format mxfp8, mxfp4 or nvfp4");
  Job job{.model = source, .recipe = recipe};
  validate(layout, job.model.config);
  if (recipe.router_loss != 0 && source.config.graph->experts == 0)
    refuse("--router-loss needs a model with experts, such as tiny-moe");
  if (recipe.router_loss != 0 && !source.config.graph->can_balance)
    refuse("--router-loss is for softmax routers; this model balances its experts with a bias");
  job.batches = open_batches(batches, job.model.config, recipe.seed);
  if (!batches.tokens.empty()) {
    const Shape shape = job.batches(0).input_ids.shape();
    if ((flags.given("--batch") && batches.batch != shape[0]) ||
        (flags.given("--seq") && batches.seq != shape[1])) {
      refuse("--batch and --seq do not apply to --tokens, whose batch is ", shape);
    }
  }
  print_warnings(source.config);
  return job;
}

RunOptions JobOptions::run_options() const {
  return {.backend = backend, .timeout = std::chrono::seconds(timeout_seconds)};
}

Shape JobOptions::batch_shape(const Job& job) const {
  return batches.tokens.empty() ? Shape{batches.batch, batches.seq}
                                : job.batches(0).input_ids.shape();
}

void JobOptions::require_memory(Workload workload, const Job& job, const Layout& split) const {
  require_memory(estimate_memory(workload, job, batch_shape(job), split), split);
}

void JobOptions::require_memory(double bytes, const Layout& split, double disk) const {
  // Processes may be on different machines, so this one answers for its share alone.
  const int processes = backend.starts_with("mpi") ? split.ranks() : 1;
  memory.require(bytes / processes, text("this run (", to_string(split), ")"),
                 "use a smaller batch or model, or fewer ranks", disk);
}

void print_warnings(const ModelConfig& config) {
  for (const std::string& line : config.warnings) print_warning(line);
}

bool gives_layout(const Flags& flags) {
  Flags options;
  Layout unused;
  declare_layout_options(options, unused);
  return std::any_of(options.all().begin(), options.all().end(), [&](const Flag& option) {
    return option.name != "--reduction" && flags.given(option.name);
  });
}

}  // namespace goldshard::cli
