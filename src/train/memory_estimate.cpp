#include "train/memory_estimate.hpp"

#include <algorithm>

#include "weights/weight_files.hpp"

namespace goldshard {
namespace {

constexpr double program_bytes = 28 << 20;  // With the freed blocks that it keeps for reuse.
constexpr double rank_bytes = 1 << 20;      // Its thread's GEMM buffers and messages.

// The letters of docs/training.md.
struct Sizes {
  double s;  // Bytes in an element of the working dtype.
  double l, h, q, k, i, v;
  double scores;  // Heads times tokens in a row.
  bool is_llama;
};

Sizes sizes_of(const ModelConfig& config, DType dtype, double row_length, const Layout& layout) {
  const auto real = [](std::int64_t size) { return static_cast<double>(size); };
  return {.s = real(size_of(dtype)),
          .l = real(config.layers),
          .h = real(config.hidden_size) *
               (layout.sequence_parallel ? (2 + layout.tp) / 3.0 : layout.tp),
          .q = real(config.heads * config.head_dim),
          .k = real(config.kv_heads * config.head_dim),
          .i = real(config.intermediate_size),
          .v = real(config.vocab_size),
          .scores = real(config.heads) * row_length,
          .is_llama = config.architecture == Architecture::llama};
}

// The next five are per token. These are the operands of the weights' gradients.
double until_update(const Sizes& n) {
  const double layer =
      (8 + 6 * n.s) * n.h + 2 * n.s * (n.q + n.k) + (n.is_llama ? 3 : 2) * n.s * n.i;
  return n.l * layer + (4 + 3 * n.s) * n.h + n.s * n.v;
}

double until_backward(const Sizes& n) {
  const double layer = 4 * n.s * (n.h + n.q) + (n.is_llama ? 2 * n.s * (n.k + n.i) : 0) +
                       (4 + n.s) * n.i + 4 * n.scores;
  return n.l * layer + 2 * n.s * n.h + (4 + n.s) * n.v;
}

// The temporaries of the hungriest op: the loss, attention or the activation function.
double within_an_op(const Sizes& n) {
  return std::max({(20 - 2 * n.s) * n.v, 16 * n.scores + 32 * n.q, (n.is_llama ? 20 : 12) * n.i});
}

double in_a_trace(const Sizes& n) {
  return n.l * n.s * (7 * n.h + 2 * n.q + 2 * n.k + (n.is_llama ? 3 : 2) * n.i) + n.s * n.v;
}

// The tape of some layers, and the temporaries of attention or of the logits.
double in_decoding(const Sizes& n, double taped_layers) {
  const double layer = (until_backward(n) + until_update(n) - (4 + 2 * n.s) * n.v) / n.l;
  return taped_layers * layer + std::max(12 * n.scores, n.s * n.v);
}

// A row is never split, so each data-parallel rank's first micro-batch is its largest.
std::int64_t rows_at_once(std::int64_t batch, const Layout& layout) {
  std::int64_t rows = 0;
  for (int index = 0; index < layout.dp; ++index)
    rows += layout.micro_batch(balanced_range(batch, layout.dp, index), 0).size();
  return rows;
}

struct Footprint {
  double model;        // Between steps.
  double step;         // More at the peak of a step,
  double traced_step;  // or of a traced one.
  double trace;        // More after that.
};

Footprint footprint(const Job& job, const Shape& batch, const Layout& layout) {
  double all = 0;
  double largest = 0;
  for (const auto& [name, shape] : parameter_shapes(job.model.config)) {
    all += static_cast<double>(numel(shape));
    largest = std::max(largest, static_cast<double>(numel(shape)));
  }
  if (job.model.config.tie_embeddings && layout.pp > 1) all += largest;
  const auto length = static_cast<double>(batch[1]);
  const Sizes n = sizes_of(job.model.config, job.recipe.dtype, length, layout);
  const double copies = all * layout.dp;
  const double weights = bytes_per_weight(job.recipe.dtype) * copies;
  const double owned = layout.zero ? all : copies;
  const double tokens = static_cast<double>(batch[0]) * length;
  const double part = static_cast<double>(rows_at_once(batch[0], layout)) * length;
  // A pipeline runs all micro-batches forward before any goes backward.
  const double passes =
      (layout.pp > 1 ? tokens : part) * until_backward(n) + part * within_an_op(n);
  const double update = 4 * owned + 12 * largest;
  const double kept = tokens * until_update(n);
  const double trace = kept + tokens * in_a_trace(n) + 4 * owned + 4 * copies;
  return {.model = weights + 8 * owned + rank_bytes * layout.ranks(),
          .step = kept + std::max(passes, update),
          .traced_step = std::max(kept + tokens * in_a_trace(n) / 2 + passes, trace + 8 * largest),
          .trace = trace};
}

}  // namespace

double estimate_memory(Workload workload, const Job& job, const Shape& batch,
                       const Layout& layout) {
  const Footprint split = footprint(job, batch, layout);
  const Footprint dense = footprint(job, batch, Layout{});
  if (workload == Workload::train) return program_bytes + split.model + split.step;
  if (workload == Workload::golden) {
    return program_bytes +
           std::max(dense.model + dense.traced_step, split.model + split.traced_step);
  }
  return program_bytes + split.model + dense.model +
         std::max(split.traced_step, split.trace + dense.traced_step);
}

double bytes_per_weight(DType dtype) {
  return dtype == DType::f32 ? 4 : 6;
}

double estimate_generation(const ModelConfig& config, const Layout& layout,
                           const GenerateOptions& options) {
  const double element_bytes =
      options.quantization ? options.quantization->bits / 8.0 : bytes_per_weight(options.dtype);
  double weights = program_bytes;
  for (const auto& [name, shape] : parameter_shapes(config))
    weights += element_bytes * layout.dp * static_cast<double>(numel(shape));
  if (options.new_tokens == 0) return weights;
  const auto prompt = static_cast<double>(options.prompt.size());
  const double all = prompt + static_cast<double>(options.new_tokens) - 1;
  const double longest = options.use_cache ? prompt : all;  // The most tokens in one pass.
  const Sizes n = sizes_of(config, options.dtype, longest, layout);
  const double cache = options.use_cache ? 2 * n.s * (n.l * n.k + n.q) * all : 0;
  return weights + cache + longest * in_decoding(n, options.use_cache ? 1 : n.l);
}

}  // namespace goldshard
