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

Routing route(const Variable& logits, const Tensor& experts, const RouteOptions& options) {
  const Tensor wide = widened("route", logits.value());
  if (wide.ndim() == 0 || experts.ndim() == 0 ||
      without_axis(experts.shape(), -1) != without_axis(wide.shape(), -1))
    refuse("route: needs logits [..., E] and experts [..., count], not ", describe(logits.value()),
           " and ", describe(experts));
  std::vector<std::int64_t> places =
      checked_ids("route: expert", experts, wide.size(-1)).to_vector<std::int64_t>();
  for (std::int64_t i = 0; i < std::ssize(places); ++i)
    places[i] += i / experts.size(-1) * wide.size(-1);

  const Tensor p = softmax(constant(wide)).value();
  const Tensor chosen =
      take(reshape(p, {p.numel()}), 0, Tensor::from_vector(experts.shape(), places));
  const Tensor total = unsqueeze(sum(chosen, -1), -1);
  const Tensor weights = options.normalize ? chosen / total : chosen;

  const auto derivative = [=](const Tensor& dw) {
    const Tensor g = options.normalize ? (dw - centre_of(weights, dw)) / total : dw;
    Sum terms = Sum(reshape(g, {g.numel()})).scatter_add(0, places, p.numel()).reshape(p.shape());
    if (options.probability_gradient)
      terms += Sum(broadcast_to(*options.probability_gradient, p.shape()));
    const Tensor dp = terms.round(p.dtype());
    return Gradients{Sum::product(p, dp - centre_of(p, dp))};
  };
  return {experts, record(OpKind::local, "route", weights, {logits}, derivative), p};
}

}  // namespace goldshard
