// The factors are bytes for each element, as test/python/evidence/memory_test.py measures them.
#include "compare/memory_estimate.hpp"

#include <algorithm>
#include <set>

#include "judge/memory_estimate.hpp"

namespace goldshard {

double estimate_comparison(const Comparison& stock, const ModelConfig& config) {
  const std::set<std::string> missing(stock.missing.begin(), stock.missing.end());
  double largest = 0;
  double weights = 0;
  for (const graph::Weight& weight : config.graph->weights) weights += elements(weight.shape);
  double activations = 0;
  double undumped = 0;
  double attention = 0;
  for (const auto& [name, dtype, shape, slices] : stock.manifest.tensors) {
    const std::optional<std::string> parameter = graph::parameter_of(name);
    largest = std::max(largest, elements(shape));

    if (!parameter) activations += elements(shape);
    if (!parameter && missing.contains(name)) undumped += elements(shape);
    if (name != "input_ids") continue;
    for (const graph::Call& call : config.graph->calls) {
      if (!call.is<graph::Attention>()) continue;
      const graph::Pieces& heads = config.graph->input(call).features.parts[0];
      const double length = elements({shape.back()});
      attention = 650 * scores_at_once(elements({shape[0], heads.count}), length, length) +
                  200 * elements({heads.count, heads.width}) * elements(shape);
    }
  }
  if (stock.exact) return program_bytes + 35 * largest;
  const auto width = static_cast<double>(size_of(stock.manifest.recipe.dtype));
  // The replay keeps four noisy samples of what was not dumped.
  const double one_op = std::max((32 + 35 * undumped / activations) * largest, attention);
  return 4 * program_bytes + one_op + width * (weights + activations / 3) + 4 * undumped;
}

}  // namespace goldshard
