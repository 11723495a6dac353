#include <algorithm>
#include <span>

#include "nn/attention_block.hpp"
#include "tensor/fold.hpp"
#include "train/holdings.hpp"
#include "train/memory_estimate.hpp"

namespace goldshard {
namespace {

constexpr double program_bytes = 28 << 20;  // With the freed blocks that it keeps for reuse.
constexpr double rank_bytes = 1 << 20;      // Its thread's GEMM buffers and messages.

// A 16-bit weight has a master too.
double bytes_per_weight(DType dtype) {
  return dtype == DType::f32 ? 4 : 6;
}

// Bytes for each token, over all tensor ranks.
struct TokenBytes {
  double until_update = 0;    // The operands of the weights' gradients.
  double until_backward = 0;  // The rest of the tape.
  double within_an_op = 0;    // The temporaries of the hungriest one.
  double in_a_trace = 0;
  double in_a_cache = 0;
  double scores = 0;  // The most elements of them in one attention.
  double repeated_keys = 0;
  double between_blocks = 0;
};

// Adds up what each call holds. `s` is the size of an element in the run's dtype.
struct Tally {
  const graph::Graph& model;
  const Layout& layout;
  double s;
  double row_length;
  bool is_quantized = false;
  double in = 0;   // Elements in the call's last input,
  double out = 0;  // and in its result.
  const graph::Call* call = nullptr;
  TokenBytes bytes = {};

  void hold(double until_update, double until_backward, double meanwhile = 0) {
    bytes.until_update += until_update;
    bytes.until_backward += until_backward;
    bytes.within_an_op = std::max(bytes.within_an_op, meanwhile);
  }

  // Under a linear format, the weight's gradient keeps decoded copies of both operands instead.
  void hold_linear(double operands, double until_backward) {
    if (!is_quantized) return hold(operands, until_backward);
    hold(4 * (in + out), operands + until_backward, 20 * std::max(in, out));
  }

  void operator()(const graph::TokenEmbedding&) { hold(s * out, 2 * s * out); }
  void operator()(const graph::PositionEmbedding&) {}
  void operator()(const graph::Norm&) { hold((4 + 2 * s) * out, 0); }
  void operator()(const graph::Column&) { hold_linear(s * out, 0); }
  void operator()(const graph::Row&) { hold_linear(s * (in + out), s * out); }
  void operator()(const graph::View&) {}
  void operator()(const graph::Part&) {}
  void operator()(const graph::Attention& op) {
    // Each context rank gathers all keys and values.
    // Long rows hold a few blocks of scores, and the estimates of three gradients.
    const bool is_long = row_length > long_queries;
    const double scores =
        is_long ? 0 : static_cast<double>(call->features.parts[0].count) * row_length;
    // Means over q and the result, and over k and v, whose widths differ in latent attention.
    const auto size = [&](int i) {
      return static_cast<double>(model.input(*call, i).features.size());
    };
    const double q = (size(0) + out) / 2;
    const double kv = call->inputs.size() > 3 ? q : size(2);
    hold(0,
         (2 + 2 * layout.cp) * s * q + 2 * (layout.cp - 1) * s * kv + (op.rope ? 2 * s * kv : 0) +
             (op.softcap ? 8 : 4) * scores,
         (op.softcap ? 20 : 16) * scores + (is_long ? 64 : 32) * q * layout.cp);
    if (call->inputs.size() > 3) hold(0, 32 * q);  // The joined queries and keys, and their terms.
    bytes.in_a_cache += 2 * s * kv;
    bytes.scores = std::max(bytes.scores, scores);
    bytes.repeated_keys = std::max(bytes.repeated_keys, 2 * s * q);
  }
  void operator()(const graph::Activation&) {
    const bool is_gated = call->inputs.size() > 1;
    hold(0, (4 + (is_gated ? 3 : 1) * s) * out, (is_gated ? 20 : 12) * out);
  }
  void operator()(const graph::Replicated& op) { hold(op.is_wide ? 4 * (in + out) : s * out, 0); }
  void operator()(const graph::Experts& op) {
    const auto copies = static_cast<double>(op.per_token);
    const auto width = static_cast<double>(model.weight(call->weights[1]).features.size());
    const auto hidden = static_cast<double>(call->features.size() * layout.tp);  // Even under sp.
    hold(copies * s * (2 * hidden + 3 * width),
         copies * (5 * s * hidden + ((op.clamp ? 28 : 4) + 3 * s) * width) + s * out + 12 * in,
         copies * (20 * width + 4 * s * hidden));
  }
  void operator()(const graph::Add&) { hold(0, s * out); }
  void operator()(const graph::Scale&) { hold(0, s * out); }
  void operator()(const graph::Softcap&) { hold(0, (4 + s) * out); }
  void operator()(const graph::Dropout&) {}
  void operator()(const graph::Name&) {}
};

TokenBytes bytes_of(const graph::Graph& model, std::span<const graph::Section> sections,
                    DType dtype, double row_length, const Layout& layout,
                    bool has_linear_format = false) {
  // Under sequence parallelism, about a third of what is not split is gathered.
  const double copies = layout.sequence_parallel ? (2 + layout.tp) / 3.0 : layout.tp;
  const auto elements = [&](graph::ValueId id) {
    const graph::Features& features = model.calls[id].features;
    return static_cast<double>(features.size()) * (features.is_split ? 1 : copies);
  };
  Tally tally{model, layout, static_cast<double>(size_of(dtype)), row_length};
  for (const graph::Section& section : sections) {
    for (graph::ValueId id = section.begin; id < section.end; ++id) {
      tally.call = &model.calls[id];
      tally.in = tally.call->inputs.empty() ? 0 : elements(tally.call->inputs.back());
      tally.out = elements(id);
      tally.is_quantized = has_linear_format && model.is_linear_in_block(*tally.call);
      std::visit(tally, tally.call->op);
      if (!tally.call->traced_as.empty()) tally.bytes.in_a_trace += tally.s * tally.out;
    }
    tally.bytes.between_blocks += tally.s * elements(section.output);
  }
  if (&sections.back() == &model.sections.back()) {
    const auto logits = static_cast<double>(model.vocabulary());  // For the loss.
    tally.hold(0, tally.s * logits, (4 + tally.s) * logits);
  }
  return tally.bytes;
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
  double moments;      // The part of `model` that the first update adds.
  double loading;      // More while the largest weight is read.
};

Footprint footprint(const Job& job, const Shape& batch, const Layout& layout,
                    Phase until = Phase::update) {
  const graph::Graph& model = *job.model.config.graph;
  double all = 0;
  double copies = 0;  // Over all replicas.
  double largest = 0;
  const auto count = [&](const graph::Weight& weight) {
    const auto size = static_cast<double>(numel(weight.shape));
    all += size;
    copies += size * replicas_of(weight, layout);
    largest = std::max(largest, size / (weight.is_of_experts ? layout.ep : 1));
  };
  for (const graph::Weight& weight : model.weights) count(weight);
  if (model.is_tied && layout.pp > 1) count(model.token_table());

  const auto length = static_cast<double>(batch[1]);
  const TokenBytes n = bytes_of(model, model.sections, job.recipe.dtype, length, layout,
                                job.recipe.linear_format.has_value());
  const double weights = layout.zero == 3 && layout.replicas() > 1
                             ? 4 * all + 4 * largest * layout.replicas()
                             : bytes_per_weight(job.recipe.dtype) * copies;
  const double owned = layout.zero > 0 ? all : copies;
  const double tokens = static_cast<double>(batch[0]) * length;
  const double part = static_cast<double>(rows_at_once(batch[0], layout)) * length;
  // GPipe runs all micro-batches forward before any goes backward.
  const double under_way = layout.pp > 1 && layout.schedule == Schedule::gpipe
                               ? tokens
                               : std::min(tokens, part * (layout.pp + 1) / 2);
  // Recomputation has one block's tape at a time on each stage, beside the output layer's.
  const TokenBytes head =
      bytes_of(model, std::span(model.sections).last(1), job.recipe.dtype, length, layout);
  const double live = std::min(1.0, layout.pp / static_cast<double>(model.layers()));
  const double tape = !layout.recompute
                          ? under_way * n.until_backward
                          : under_way * (n.between_blocks + head.until_backward) +
                                part * live * (n.until_backward - head.until_backward);
  const double passes = tape + part * n.within_an_op;
  const double update =
      until == Phase::forward ? 0 : 4 * owned + (until == Phase::update ? 12 : 4) * largest;
  // The operands of earlier passes are folded once they outweigh their totals.
  const double totals =
      folded_bytes * (layout.zero >= 2 ? all + largest * layout.replicas() : copies);
  const double unfolded = layout.recompute
                              ? part * live * n.until_update + under_way * head.until_update
                              : under_way * n.until_update;
  const double kept = std::min(tokens * n.until_update, unfolded + 2 * totals);
  const double trace = kept + tokens * n.in_a_trace + 4 * owned + 4 * copies;
  return {.model = weights + 8 * owned + rank_bytes * layout.ranks(),
          .step = kept + std::max(passes, update),
          .traced_step = std::max(kept + tokens * n.in_a_trace / 2 + passes, trace + 8 * largest),
          .trace = trace,
          .moments = 8 * owned,
          .loading = 4 * largest};
}

}  // namespace

double estimate_memory(Workload workload, const Job& job, const Shape& batch,
                       const Layout& layout) {
  const Footprint split = footprint(job, batch, layout);
  const Footprint dense = footprint(job, batch, Layout{});
  if (workload == Workload::train) return program_bytes + split.model + split.step;
  return program_bytes + split.model + dense.model +
         std::max(split.traced_step, split.trace + dense.traced_step);
}

double estimate_golden(const GoldenWork& work, const Job& job, const Shape& batch,
                       const Layout& layout) {
  const Footprint dense = footprint(job, batch, Layout{}, work.until);
  const Footprint split = footprint(job, batch, layout, work.until);
  const bool updates = work.has_earlier_steps || work.until == Phase::update;
  const double weights = dense.model - dense.moments;
  // Without an update there are no moments, and the masters go once they are written.
  const double masters =
      work.until == Phase::update || job.recipe.dtype == DType::f32 ? 0 : weights * 2 / 3;
  const double first = updates ? dense.model + dense.step
                               : std::max(weights + dense.loading, weights - masters + dense.step);
  const double second =
      work.is_split ? split.model - (updates ? 0 : split.moments) + split.traced_step : 0;
  return program_bytes + std::max(first, second);
}

int replicas_of(const graph::Weight& weight, const Layout& layout) {
  return replica_ring(layout, weight.is_of_experts).size;
}

double estimate_generation(const ModelConfig& config, const Layout& layout,
                           const GenerateOptions& options) {
  const double element_bytes =
      options.quantization ? options.quantization->bits / 8.0 : bytes_per_weight(options.dtype);
  const graph::Graph& model = *config.graph;
  double weights = program_bytes;
  for (const graph::Weight& weight : model.weights)
    weights +=
        element_bytes * replicas_of(weight, layout) * static_cast<double>(numel(weight.shape));
  if (options.new_tokens == 0) return weights;

  const auto prompt = static_cast<double>(options.prompt.size());
  const double all = prompt + static_cast<double>(options.new_tokens) - 1;
  double longest = options.use_cache ? prompt : all;  // The most tokens in one pass.
  for (const std::int64_t position : model.long_from) {
    const auto refilled = static_cast<double>(position) + 1;
    if (refilled <= all) longest = std::max(longest, refilled);
  }
  // With a cache, only one block at a time is on the tape.
  const auto layers = static_cast<double>(model.layers());
  const TokenBytes n = bytes_of(model, std::span(model.sections).first(model.layers() + 1),
                                options.dtype, longest, layout);
  const double tape = (n.until_backward + n.until_update) / (options.use_cache ? layers : 1);
  const auto logits = static_cast<double>(size_of(options.dtype) * model.vocabulary());
  const double cache = options.use_cache ? (n.in_a_cache + n.repeated_keys) * all : 0;
  return weights + cache + longest * (tape + std::max(12 * n.scores, logits));
}

}  // namespace goldshard
