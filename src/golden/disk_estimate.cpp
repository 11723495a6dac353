#include <algorithm>

#include "golden/golden.hpp"
#include "judge/memory_estimate.hpp"
#include "train/memory_estimate.hpp"

namespace goldshard {

double estimate_disk(const Job& job, const Shape& batch, const Layout& layout,
                     const std::set<std::string>& names) {
  const graph::Graph& model = *job.model.config.graph;
  double weights = 0;
  for (const graph::Weight& weight : model.weights) weights += 4 * elements(weight.shape);
  double dense = 0;
  double ranks = 0;
  for (const std::string& name : names) {
    const std::optional<std::string> parameter = graph::parameter_of(name);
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

}  // namespace goldshard
