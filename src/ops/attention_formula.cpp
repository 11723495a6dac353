// One head at a time, in blocks of queries. It grants what eager kernels store and what fused ones
// do.

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "bounds/softmax.hpp"
#include "ops/attention.hpp"

namespace goldshard {
namespace {

constexpr std::int64_t block_scores = 1 << 18;

class Formula {
 public:
  explicit Formula(const OpCall& call)
      : call_(call),
        at_(call),
        dtype_(call["q"].dtype()),
        scale_(bounds::held_as(at_.scale(), dtype_)) {}

  void add_head(std::int64_t sample, std::int64_t head) {
    const Tensor k = at_.of_head("k", sample, head);
    const Tensor v = at_.of_head("v", sample, head);
    const Bounded keys(k);
    const Bounded keys_turned(transpose(k));
    const Bounded values_turned(transpose(v));
    bounds::Product dk;
    bounds::Product dv;
    const std::int64_t rows = std::max<std::int64_t>(block_scores / k.size(0), 16);
    for (std::int64_t first = 0; first < at_.scores[2]; first += rows) {
      const Range queries{first, std::min(first + rows, at_.scores[2])};
      const Bounded q(slice(at_.of_head("q", sample, head), 0, queries));
      const Bounded product = matmul(q, keys_turned);
      const Bounded raw = scaled(product, q, keys_turned);
      const std::optional<double> cap = call_.settings.softcap;
      const Bounded t = cap ? keep(tanh(keep(raw / *cap))) : 0.0;
      const bounds::Softmax softmax(
          biased(cap ? keep(*cap * t) : raw, at_.bias(sample, head, queries)), dtype_);
      const Bounded out = softmax.mean_of(v, k);
      parts_["out"].push_back(out);
      parts_["lse"].push_back(softmax.log_sum());
      if (!call_.has(upstream_name)) continue;

      const Bounded dy(slice(at_.of_head(upstream_name, sample, head), 0, queries));
      // Fused kernels compute the scores again, and subtract the lse that they kept in f32.
      const Bounded lse = exactly(parts_["lse"].back());
      const Bounded again = within_keys(exp(error_of(product * scale_) + error_of(lse + 0.0)));
      const Bounded p = keep(softmax.shares() * again);
      const Bounded dp = keep(matmul(dy, values_turned));
      // Fused kernels get the sum of p · dp from the stored result, as the sum of dy · out.
      const Bounded weighted = keep(softmax.unbalanced() * dp);
      const Bounded centre = keep(with_errors(row_sum(dy * keep(out)), row_sum(weighted)));
      Bounded ds = keep(with_errors(p * (dp - centre), keep(exactly(weighted))));
      if (cap) ds = keep(keep(ds) * keep(1 - square(t)));
      ds = times_scale(ds);
      parts_["q.grad"].push_back(matmul(ds, keys));
      dk.add(transpose(ds), q);
      dv.add(transpose(p), dy);
    }
    if (!call_.has(upstream_name)) return;
    parts_["k.grad"].push_back(dk.result());
    parts_["v.grad"].push_back(dv.result());
  }

  [[nodiscard]] Results results() const {
    Results all;
    for (const auto& [name, parts] : parts_) {
      const Shape shape = at_.by_head(name == "k.grad" || name == "v.grad" ? "k" : "q").shape();
      Bounded x = concatenate(parts);
      if (name == "lse") {
        all.emplace(name, reshape(x, {shape[0], shape[1], shape[2]}));
        continue;
      }
      if (const std::int64_t group = at_.scores[1] / shape[1]; group > 1)
        x = sum(keep(reshape(x, {shape[0], shape[1], group, shape[2], shape[3]})), 2);
      all.emplace(name, x.viewed([&](const Tensor& t) { return at_.swapped(reshape(t, shape)); }));
    }
    return all;
  }

 private:
  [[nodiscard]] Bounded keep(const Bounded& x) const { return stored(x, dtype_); }

  // A row that a float mask lowers by 1e30 has an lse that is just its top score. Its probabilities
  // then come out too large by the number of keys, and no more.
  [[nodiscard]] Bounded within_keys(const Bounded& factor) const {
    return factor.map([most = static_cast<double>(at_.scores[3])](bounds::Number n) {
      n.worst = std::fmin(n.worst, most);
      for (double* part : {&n.variance, &n.in_row, &n.in_all})
        *part = std::fmin(*part, most * most);
      return n;
    });
  }

  // A power of two changes no digit.
  [[nodiscard]] bool scale_rounds() const {
    int exponent = 0;
    return std::abs(std::frexp(at_.scale(), &exponent)) != 0.5;
  }

  [[nodiscard]] Bounded times_scale(const Bounded& x) const {
    return scale_rounds() ? keep(x * scale_) : x * scale_;
  }

  // Kernels scale the stored product, or the queries. What the keys share then moves a whole row
  // of scores alike, which softmax ignores.
  [[nodiscard]] Bounded scaled(const Bounded& product, const Bounded& q,
                               const Bounded& keys) const {
    Bounded after = times_scale(keep(product));
    if (!scale_rounds()) return after;
    const Bounded before = keep(matmul(keep(q * at_.scale()), keys));
    return {after.shape(), [&](std::int64_t i) {
              bounds::Number n = after.numbers()[i];
              n.worst = std::max(n.worst, before.numbers()[i].worst);
              n.variance = std::max(n.variance, before.numbers()[i].variance);
              return n;
            }};
  }

  [[nodiscard]] Bounded biased(const Bounded& scores, const Tensor& bias) const {
    const bool adds = call_.has("mask") && is_float(call_["mask"].dtype());
    const Bounded total =
        adds ? select(equal(bias, 0), scores, keep(scores + Bounded(bias))) : scores;
    return select(equal(bias, -HUGE_VAL), -HUGE_VAL, total);
  }

  const OpCall& call_;
  AttentionCall at_;
  DType dtype_;
  Bounded scale_;
  std::map<std::string, std::vector<Bounded>> parts_;
};

}  // namespace

Results attention_formula(const OpCall& call) {
  if (call["q"].numel() == 0 || call["k"].numel() == 0) return {};
  const Shape scores = AttentionCall(call).scores;
  Formula formula(call);
  for (std::int64_t sample = 0; sample < scores[0]; ++sample) {
    for (std::int64_t head = 0; head < scores[1]; ++head) formula.add_head(sample, head);
  }
  return formula.results();
}

}  // namespace goldshard
