#include "cli/job_options.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/warnings.hpp"
#include "core/text.hpp"
#include "io/text_file.hpp"
#include "judge/ops/options.hpp"

namespace goldshard::cli {
namespace {

// The world has a limit of its own.
constexpr Bounds<int> rank_counts{1, 1024};
constexpr Bounds<std::int64_t> batch_sizes{1, 1 << 24};

void declare_model(Flags& flags, JobOptions& options) {
  flags.word("--model", "M", options.model,
             "tiny-llama, tiny-gpt2, tiny-moe, a Hugging Face folder, or a config.json for random "
             "weights");
  flags.add({"--layers", "N", "Keep only the model's first N blocks",
             [&options](const std::string& digits) { options.layers = parse_integer(digits, {1}); },
             "all"});
  flags.number("--seed", options.recipe.seed, "Of random weights, batches and dropout");
  flags.choice("--dtype", options.recipe.dtype,
               {{"f32", DType::f32}, {"bf16", DType::bf16}, {"f16", DType::f16}},
               "Of weights and activations; master weights stay f32");
}

void declare_data(Flags& flags, JobOptions& options) {
  flags.path("--tokens", "FILE", options.batches.tokens,
             "The batch of every step: safetensors, JSON or text");
  flags.path("--text", "FILE", options.batches.text,
             "Bytes as token ids; each step draws new windows");
  flags.number("--batch", options.batches.batch, batch_sizes, "Rows in a batch, without --tokens");
  flags.number("--seq", options.batches.seq, batch_sizes, "Tokens in a row, without --tokens");
  flags.toggle("--harsh", options.batches.harsh,
               "Random weights and batches that provoke the faults which mild ones hide");
  flags.number("--steps", options.steps, {1}, "Training steps");
}

void declare_layout(Flags& flags, Layout& layout) {
  flags.number("--tp", layout.tp, rank_counts, "Tensor-parallel ranks");
  flags.number("--dp", layout.dp, rank_counts, "Data-parallel ranks");
  flags.number("--pp", layout.pp, rank_counts, "Pipeline stages");
  flags.number("--cp", layout.cp, rank_counts, "Context-parallel ranks");
  flags.choice("--cp-order", layout.cp_order,
               {{"zigzag", ContextOrder::zigzag}, {"contiguous", ContextOrder::contiguous}},
               "How they share the positions");
  flags.number("--ep", layout.ep, rank_counts,
               "How many of the dp times cp ranks share out the experts");
  flags.toggle("--sp", layout.sequence_parallel, "Sequence parallelism over the tensor ranks");
  flags.number("--micro-batches", layout.micro_batches, {1, 4096},
               "Parts of each data-parallel rank's batch");
  flags.choice("--zero", layout.zero, {{"0", 0}, {"1", 1}, {"2", 2}, {"3", 3}},
               "ZeRO stage: 1 shares out moments, 2 also gradients, 3 also weights");
  flags.choice("--schedule", layout.schedule,
               {{"gpipe", Schedule::gpipe}, {"1f1b", Schedule::one_forward_one_backward}},
               "Of the pipeline");
  flags.toggle("--recompute", layout.recompute, "Run each block's forward pass again in backward");
  flags.choice("--reduction", layout.reduction,
               {{"exact", Reduction::exact}, {"rounded", Reduction::rounded}},
               "Add across ranks exactly, or as real systems do");
}

void declare_recipe(Flags& flags, Recipe& recipe) {
  declare_adamw_rates(flags, recipe.adamw);
  flags.add({"--no-decay", "GLOB,GLOB", "Parameters without weight decay, such as '*bias,*norm*'",
             [&recipe](const std::string& list) { recipe.no_decay = split_list(list); }});
  flags.number("--eps", recipe.adamw.eps, {0}, "AdamW's epsilon");
  flags.number("--clip", recipe.clip, {0}, "The largest gradient norm; 0 is off");
  flags.add({"--dropout", "X", "Probability; the config's is ignored",
             [&recipe](const std::string& digits) { recipe.dropout = parse_fraction(digits); },
             "0"});
  flags
      .number("--router-loss", recipe.router_loss, {0, 1e6},
              "The weight of the experts' balancing loss")
      .default_text = "the config's, with output_router_logits";
  flags.add({"--loss-scale", "X", "A power of two, halved on overflow",
             [&recipe](const std::string& digits) {
               int exponent = 0;
               recipe.loss_scale = parse_real(digits, {0x1p-100, 0x1p100});
               if (std::frexp(*recipe.loss_scale, &exponent) != 0.5)
                 refuse("needs a power of two, not ", digits);
             },
             "1; 65536 for f16"});
  std::vector<std::pair<std::string, std::optional<LinearFormat>>> formats;
  formats.reserve(linear_formats.size());
  for (const LinearFormat format : linear_formats) formats.emplace_back(to_string(format), format);
  flags.choice("--linear-format", recipe.linear_format, formats,
               "Of the operands of the blocks' linear layers, forward and backward");
  flags.choice("--scale-rule", recipe.scale_rule,
               {{"ocp", ScaleRule::ocp}, {"nvidia", ScaleRule::nvidia}},
               "How --linear-format chooses a block's scale");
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
  declare_data(flags, *this);
  declare_recipe(flags, recipe);
}

void JobOptions::declare_for_inference(Flags& flags) {
  declare_model(flags, *this);
  declare_layout(flags, layout);
  flags.word("--backend", "NAME", backend, "threads, mpi (under mpirun), nccl or mpi+nccl");
  flags.number("--timeout", timeout_seconds, {1}, "Seconds that a rank waits for a stuck one");
  flags.number("--threads", threads, {1, 1024}, "Threads for all ranks together; changes no bit")
      .default_text = "all cores";
  memory.declare(flags);
  flags.toggle("--json", json, "Print one JSON object");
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

bool gives_layout(const Flags& flags) {
  constexpr std::array names{"--tp",       "--dp", "--pp",       "--sp", "--micro-batches",
                             "--zero",     "--cp", "--cp-order", "--ep", "--schedule",
                             "--recompute"};
  return std::any_of(names.begin(), names.end(),
                     [&](const char* name) { return flags.given(name); });
}

}  // namespace goldshard::cli
