#include <algorithm>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/experts.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {

BalancingLoss::BalancingLoss(std::int64_t experts)
    : counts_(zeros({experts + 1}, DType::i64)), probabilities_(Sum::zero({experts})) {}

void BalancingLoss::add(const Routing& routing, const std::optional<Tensor>& counted) {
  const std::int64_t experts = probabilities_.shape()[0];
  const Tensor& p = routing.probabilities;
  if (p.size(-1) != experts)
    refuse("BalancingLoss: is of ", experts, " experts, but the routing is ", describe(p));
  const Tensor counts =
      broadcast_to(counted.value_or(ones({}, DType::boolean)), without_axis(p.shape(), -1));
  const std::vector<bool> is_counted = counts.to_vector<bool>();
  std::vector<std::int64_t> all = counts_.to_vector<std::int64_t>();
  for (std::int64_t i = 0; const std::int64_t expert : routing.experts.to_vector<std::int64_t>())
    all.at(expert) += is_counted[i++ / routing.experts.size(-1)] ? 1 : 0;
  all.back() += std::count(is_counted.begin(), is_counted.end(), true);
  counts_ = Tensor::from_vector(counts_.shape(), all);
  probabilities_ +=
      Sum::over(reshape(select(unsqueeze(counts, -1), p, 0), {counts.numel(), experts}), {0});
  SumParts::fold_if_heavy(probabilities_);
}

BalancingLoss::Total BalancingLoss::total(const std::vector<Group>& groups, double factor) const {
  Tensor counts = counts_;
  Sum probabilities = probabilities_;
  for (const Group& group : groups) {
    counts = all_reduce(counts, group, {.tag = "tokens for each expert"});
    probabilities = probabilities.partial_over(group);
  }
  std::vector<double> each = counts.to_vector();
  const double tokens = std::max(each.back(), 1.0);
  each.pop_back();
  const Shape& shape = probabilities.shape();
  const double scale = static_cast<double>(shape[0]) / (tokens * tokens);
  const Tensor sums = probabilities.round(DType::f32, {.tag = "probabilities of the experts"});
  const Tensor loss = Sum::product(Tensor(shape, each), sums, {0}).round(DType::f32) * scale;
  for (double& count : each) count *= factor * scale;
  return {loss, Tensor(shape, each)};
}

}  // namespace goldshard
