#include <goldshard/nn/routing.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "nn/softmax.hpp"
#include "nn/vocabulary.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// Sigmoids may all underflow, where the largest share of a softmax cannot.
constexpr double least_total = 1e-20;

// From `ids` [..., k] to booleans [..., count].
Tensor is_among(const Tensor& ids, std::int64_t count) {
  return greater(sum(cast(equal(unsqueeze(ids, -1), arange(count)), DType::f32), -2), 0);
}

}  // namespace

Tensor choose_experts(const Tensor& logits, std::int64_t count) {
  require_float("choose_experts", logits);
  if (logits.ndim() == 0 || count < 1 || count > logits.size(-1))
    refuse("choose_experts: cannot choose ", count, " experts from ", describe(logits));
  const std::vector<double> all = logits.to_vector();
  std::vector<std::int64_t> order(logits.size(-1));
  std::vector<std::int64_t> chosen;
  for (auto row = all.begin(); row != all.end(); row += std::ssize(order)) {
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](std::int64_t a, std::int64_t b) {
      return row[a] > row[b] || (std::isnan(row[a]) && !std::isnan(row[b]));
    });
    chosen.insert(chosen.end(), order.begin(), order.begin() + count);
  }
  return Tensor::from_vector(with_size(logits.shape(), -1, count), chosen);
}

Tensor group_scores(const Tensor& scores, std::int64_t count) {
  require_float("group_scores", scores);
  if (scores.ndim() == 0 || count < 1 || scores.size(-1) % count != 0 ||
      scores.size(-1) / count < 2)
    refuse("group_scores: cannot make ", count, " equal groups of two or more experts from ",
           describe(scores));
  const std::int64_t size = scores.size(-1) / count;
  const Tensor groups = reshape(scores, {scores.numel() / size, size});
  const Tensor best = select(is_among(choose_experts(groups, 2), size), groups, 0);
  return reshape(sum(best, -1), with_size(scores.shape(), -1, count));
}

Tensor within_best_groups(const Tensor& scores, const ExpertGroups& groups) {
  if (groups.count == 1 && groups.kept == 1) return scores;
  const Tensor of_groups = group_scores(scores, groups.count);
  const Tensor is_kept = is_among(choose_experts(of_groups, groups.kept), groups.count);
  const std::int64_t size = scores.size(-1) / groups.count;
  return select(take(is_kept, -1, arange(scores.size(-1)) / static_cast<double>(size)), scores,
                -HUGE_VAL);
}

Routing route(const Variable& logits, const Tensor& experts, const RouteOptions& options) {
  const Tensor wide = widened("route", logits.value());
  if (wide.ndim() == 0 || experts.ndim() == 0 ||
      without_axis(experts.shape(), -1) != without_axis(wide.shape(), -1))
    refuse("route: needs logits [..., E] and experts [..., count], not ", describe(logits.value()),
           " and ", describe(experts));
  std::vector<std::int64_t> places =
      checked_experts("route: expert", experts, wide.size(-1)).to_vector<std::int64_t>();
  for (std::int64_t i = 0; i < std::ssize(places); ++i)
    places[i] += i / experts.size(-1) * wide.size(-1);

  const Tensor p = options.sigmoid ? sigmoid(wide) : softmax(constant(wide)).value();
  const Tensor chosen =
      take(reshape(p, {p.numel()}), 0, Tensor::from_vector(experts.shape(), places));
  const Tensor total = unsqueeze(sum(chosen, -1), -1) + (options.sigmoid ? least_total : 0);
  const Tensor weights = options.normalize ? chosen / total : chosen;

  const auto derivative = [=](const Tensor& dy) {
    const Tensor dw = dy * options.scale;
    const Tensor g = options.normalize ? (dw - centre_of(weights, dw)) / total : dw;
    Sum terms = Sum(reshape(g, {g.numel()})).scatter_add(0, places, p.numel()).reshape(p.shape());
    if (options.probability_gradient)
      terms += Sum(broadcast_to(*options.probability_gradient, p.shape()));
    const Tensor dp = terms.round(p.dtype());
    return Gradients{Sum::product(p, options.sigmoid ? dp * (1 - p) : dp - centre_of(p, dp))};
  };
  return {experts, record(OpKind::local, "route", weights * options.scale, {logits}, derivative),
          p};
}

}  // namespace goldshard
