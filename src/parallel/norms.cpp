#include <goldshard/parallel/norms.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "nn/rms_norm.hpp"
#include "parallel/placement.hpp"

namespace goldshard {

Variable sharded_rms_norm(const Variable& x, const Parameter& weight, const Group& group,
                          double eps) {
  require_tensor_split("sharded_rms_norm", weight, group);
  const Tensor gain = widened_row("sharded_rms_norm", weight, x);
  const std::int64_t features = weight.slice().global_shape()[0];
  const auto mean_across_ranks = [=, tag = weight.name()](const Tensor& a, const Tensor& b) {
    const Sum total = Sum::product(a, b, {-1}).partial_over(group);
    return unsqueeze(total.round(a.dtype(), {.divisor = features, .tag = tag}), -1);
  };
  return crossed({group, Held::parts, Held::parts},
                 rms_norm_with(mean_across_ranks, x, weight, gain, eps));
}

}  // namespace goldshard
