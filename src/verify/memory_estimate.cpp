// The factors are bytes for each element, as test/python/evidence/memory_test.py measures them.
#include "verify/memory_estimate.hpp"

#include <algorithm>
#include <set>

#include <goldshard/core/threads.hpp>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "ops/tiles.hpp"
#include "train/memory_estimate.hpp"
#include "verify/golden.hpp"
#include "verify/replay/attention_mask.hpp"
#include "verify/replay/step.hpp"

namespace goldshard {
namespace {

constexpr double program_bytes = 8 << 20;

double elements(const Shape& shape) {
  double count = 1;  // A product of two inputs' sizes may not fit an integer.
  for (const std::int64_t size : shape) count *= static_cast<double>(size);
  return count;
}

// Of a shape such as "..., M, N". It is 0 unless the inputs give every size.
double elements_of(const std::string& pattern, const Letters& letters) {
  double count = 1;
  for (const std::string& letter : split_list(pattern))
    count *= letters.contains(letter) ? elements(letters.at(letter)) : 0;
  return count;
}

}  // namespace

double estimate_op(const Op& op, const TensorSource& inputs, const OpSettings& settings,
                   OpWork work) {
  const Letters letters = bind_shapes(op, inputs);
  const auto product = [&](std::string_view names) {
    double count = 1;
    for (const char name : names)
      count *= letters.contains({name}) ? elements(letters.at({name})) : 0;
    return count;
  };
  double largest = std::max(product("MN"), product("NK"));
  for (const OpInput& input : op.inputs) {
    // The upstream gradient and mma's c have the result's shape, whether they are given or not.
    largest = std::max(largest, inputs.contains(input.name) ? elements(inputs.shapes.at(input.name))
                                                            : elements_of(input.shape, letters));
  }
  const bool is_scaled = op.name == "scaled_matmul";
  if (is_scaled) largest *= 2;  // There may be two codes to a byte.
  // Attention holds its mask, and a block of scores for each thread.
  const double block = std::min(product("TS"), std::max(48 * product("S"), 0x1p17)) *
                       std::min<double>(product("BH"), op_threads());
  const double scores = 2 * product("TS") + (work == OpWork::judge ? 650 : 25) * block;
  const bool is_collective = letters.contains("R");
  // Each rank gathers a whole result, except that collectives pass theirs on without a copy.
  const int copies = !is_collective ? settings.ranks.value_or(1) : op.name == "all_gather" ? 4 : 1;
  const double backward = inputs.contains(upstream_name) ? 1.4 : 1;
  const double to_run = is_scaled                                             ? 64
                        : inputs.contains(upstream_name) || !op.codes.empty() ? 24
                                                                              : 10;
  const double to_judge = is_collective ? 70 : is_tiled(op) ? 100 : op.codes.empty() ? 160 : 190;
  // A sum's result is small.
  const double each = op.name == "sum" ? 4 : work == OpWork::run ? to_run : to_judge;
  // Ranks that split a product's K each estimate all of it.
  const double each_copy =
      4 * largest + 12 * std::max(product("MN"), elements_of("..., M, N", letters));
  const double messages = op.name == "all_to_all" ? product("RR") : 0;
  return program_bytes + backward * each * largest + scores + (copies - 1) * each_copy +
         1024 * messages;
}

double estimate_disk(const Job& job, const Shape& batch, const Layout& layout,
                     const std::set<std::string>& names) {
  const graph::Graph& model = *job.model.config.graph;
  double weights = 0;
  for (const graph::Weight& weight : model.weights) weights += 4 * elements(weight.shape);
  double dense = 0;
  double ranks = 0;
  for (const std::string& name : names) {
    const std::optional<std::string> parameter = replay::parameter_of(name);
    const graph::Call* call = model.find(name);
    if (!parameter && call == nullptr) continue;
    const bool is_wide = job.recipe.dtype == DType::f32 ||
                         (job.recipe.dtype == DType::f16 && name.ends_with(".grad"));
    const double bytes =
        parameter ? 4 * elements(model.weight(*parameter).shape)
                  : (is_wide ? 4 : 2) * elements(call->features.shape(batch[0], batch[1]));
    const bool is_split =
        parameter ? model.weight(*parameter).features.is_split : call->features.is_split;
    dense += bytes;
    ranks += bytes * (parameter ? replicas_of(model.weight(*parameter), layout) : 1) *
             (is_split ? 1 : layout.tp);
  }
  // A file is written twice, since its header is known last.
  return weights + dense +
         (is_dense(layout) ? dense : std::max(dense, ranks * (1 + 1.0 / layout.ranks())));
}

double estimate_comparison(const Comparison& stock, const ModelConfig& config) {
  const std::set<std::string> missing(stock.missing.begin(), stock.missing.end());
  double largest = 0;
  double weights = 0;
  for (const graph::Weight& weight : config.graph->weights) weights += elements(weight.shape);
  double activations = 0;
  double undumped = 0;
  double scores = 0;
  for (const auto& [name, dtype, shape, slices] : stock.manifest.tensors) {
    const std::optional<std::string> parameter = replay::parameter_of(name);
    largest = std::max(largest, elements(shape));

    if (!parameter) activations += elements(shape);
    if (!parameter && missing.contains(name)) undumped += elements(shape);
    if (name != "input_ids") continue;
    for (const graph::Call& call : config.graph->calls) {
      if (!call.is<graph::Attention>()) continue;
      const graph::Pieces& heads = call.features.parts[0];
      scores =
          elements({heads.count, replay::block_rows(shape.back(), heads.width)}) * elements(shape);
    }
  }
  if (stock.exact) return program_bytes + 35 * largest;
  const auto width = static_cast<double>(size_of(stock.manifest.recipe.dtype));
  // The replay keeps four noisy samples of what was not dumped.
  const double one_op = std::max((20 + 35 * undumped / activations) * largest, 80 * scores);
  return program_bytes + one_op + width * (weights + activations / 3) + 4 * undumped;
}

}  // namespace goldshard
