#include "models/memory_estimate.hpp"

#include <algorithm>

#include "models/weight_files.hpp"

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

Sizes sizes_of(const Job& job, const Shape& batch, const Layout& layout) {
  const ModelConfig& config = job.model.config;
  const auto real = [](std::int64_t size) { return static_cast<double>(size); };
  return {.s = real(size_of(job.recipe.dtype)),
          .l = real(config.layers),
          .h = real(config.hidden_size) *
               (layout.sequence_parallel ? (2 + layout.tp) / 3.0 : layout.tp),
          .q = real(config.heads * config.head_dim),
          .k = real(config.kv_heads * config.head_dim),
          .i = real(config.intermediate_size),
          .v = real(config.vocab_size),
          .scores = real(config.heads) * real(batch[1]),
          .is_llama = config.architecture == Architecture::llama};
}

// The next four are per token. These are the operands of the weights' gradients.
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
  const Sizes n = sizes_of(job, batch, layout);
  const double copies = all * layout.dp;
  const double weights = bytes_per_weight(job.recipe.dtype) * copies;
  const double owned = layout.zero ? all : copies;
  const double tokens = static_cast<double>(batch[0]) * static_cast<double>(batch[1]);
  // A pipeline runs all micro-batches forward before any goes backward.
  const double part = tokens / layout.micro_batches;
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

double estimate_weights(const ModelConfig& config, const Layout& layout, double element_bytes) {
  double all = 0;
  for (const auto& [name, shape] : parameter_shapes(config))
    all += static_cast<double>(numel(shape));
  return program_bytes + element_bytes * all * layout.dp;
}

}  // namespace goldshard
