#include "bounds/softmax.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "bounds/sums.hpp"

namespace goldshard::bounds {
namespace {

Tensor top_of(const Bounded& x) {
  const Tensor top = unsqueeze(max(x.value(), -1), -1);
  return goldshard::select(equal(top, -HUGE_VAL), 0, top);
}

// A relative error of the exponential is an error of the score.
Bounded with_exponential(const Bounded& scores, DType dtype) {
  const Bounded e = stored(exp(exactly(scores)), dtype);
  return {scores.shape(), [&](std::int64_t i) {
            Number s = scores.numbers()[i];
            const Number& own = e.numbers()[i];
            // Where the floor counts, the share is too small to matter to the others.
            const double size = std::max(own.value, own.worst);
            s.worst += own.worst / size;
            s.variance += own.variance / (size * size);
            s.in_all += own.in_all / (size * size);
            return s;
          }};
}

// A share is highest when its own score is high and all others are low. Dividing a bounded
// exponential by a bounded sum would lose that, and all bounds once scores are uncertain by 1.
Bounded moves_of(const Bounded& scores, const Tensor& totals) {
  const auto doubt = [](const Number& s) {
    return std::min(s.worst, 300.0);
  };  // Lest exp overflow.
  const auto total = [&](double sign) {
    return row_totals(
               scores.tensor([&](const Number& s) { return std::exp(s.value + sign * doubt(s)); }))
        .to_vector();
  };
  const std::vector<double> highs = total(1);
  const std::vector<double> lows = total(-1);
  const std::vector<double> sums = totals.to_vector();
  const std::vector<double> of_top =
      max(scores.tensor([](const Number& s) { return s.value == 0 ? reach(s) : 0; }), -1)
          .to_vector();
  return {scores.shape(), [&, width = scores.shape().back()](std::int64_t i) -> Number {
            const Number& s = scores.numbers()[i];
            if (s.value == -HUGE_VAL) return {};
            const std::int64_t row = i / width;
            const double p = std::exp(s.value) / sums[row];
            const double high = std::exp(s.value + doubt(s));
            const double low = std::exp(s.value - doubt(s));
            const double worst = std::max(high / (high + std::max(lows[row] - low, 0.0)) - p,
                                          p - low / (low + std::max(highs[row] - high, 0.0)));
            // The slope of the chord to where its score has risen, and the top one has fallen.
            const double gap = reach(s) + of_top[row];
            const double slope =
                gap < 1 ? p * (1 + gap) : std::exp(s.value + gap) / sums[row] / gap;
            const double variance = std::min(slope * slope * s.variance, 1.0);
            return {p, worst, variance, 0, s.variance == 0 ? 0 : variance * s.in_all / s.variance};
          }};
}

}  // namespace

Bounded shifted(const Bounded& x) {
  return x - Bounded(top_of(x));
}

Softmax::Softmax(const Bounded& scores, DType dtype)
    : dtype_(dtype),
      top_(top_of(scores)),
      scores_(with_exponential(stored(shifted(scores), dtype), dtype)),
      total_(stored(row_sum(exactly(exp(scores_))), dtype).map([](const Number& n) {
        return n.value == 0 ? Number{1} : n;
      })),
      moves_(moves_of(scores_, total_.value())) {}

// The error is m - p · Σ m, for the moves m.
Bounded Softmax::shares() const {
  const std::vector<double> all = row_totals(moves_.tensor(&Number::variance)).to_vector();
  const Bounded balanced(moves_.shape(), [&, width = moves_.shape().back()](std::int64_t i) {
    Number n = moves_.numbers()[i];
    const double own = n.variance;
    n.in_row = n.value * n.value * std::max(all[i / width] - own, 0.0);
    n.variance = std::min(own * (1 - n.value) * (1 - n.value) + n.in_row, n.worst * n.worst);
    n.in_row = std::min(n.in_row, n.variance);
    n.in_all = own == 0 ? 0 : n.variance * n.in_all / own;
    return n;
  });
  return balanced * (exactly(total_) / total_);
}

Bounded Softmax::unbalanced() const {
  return stored(exactly(moves_), dtype_);
}

// The moves add Σ m · (v - mean). However large they are, the mean stays among the values.
Bounded Softmax::mean_of(const Tensor& values, const Tensor& keys) const {
  const Bounded mean = matmul(unbalanced(), Bounded(values)) * (exactly(total_) / total_);
  const Tensor middle = unsqueeze(goldshard::mean(values, 0), 0);
  const Tensor v = values - middle;
  const Tensor y = mean.value() - middle;
  const Tensor moves =
      moves_.tensor(&Number::variance) * goldshard::transpose(copies_of_rows(keys));
  const Tensor all = row_totals(moves);
  const Tensor extent = maximum(max(v, 0) - y, y - min(v, 0));
  const std::array fields{
      minimum(goldshard::matmul(moves_.tensor(&Number::worst), abs(v)), extent).to_vector(),
      maximum(goldshard::matmul(moves, v * v) - 2 * y * goldshard::matmul(moves, v) + y * y * all,
              0)
          .to_vector(),
      share_of_one_direction(moves, v).to_vector(),
      (row_totals(moves_.tensor(&Number::in_all)) /
       maximum(row_totals(moves_.tensor(&Number::variance)), 1e-300))
          .to_vector()};
  return with_errors(mean, {mean.shape(), [&, width = values.size(1)](std::int64_t i) {
                              const auto& [worst, variances, in_row, in_all] = fields;
                              const double variance = std::min(variances[i], worst[i] * worst[i]);
                              return Number{0, worst[i], variance, variance * in_row[i / width],
                                            variance * in_all[i / width]};
                            }});
}

Bounded Softmax::log_sum() const {
  const Bounded of_scores = row_sum(exactly(moves_) * error_of(scores_));
  const Bounded total = with_errors(Bounded(top_) + stored(log(total_), dtype_), of_scores);
  return select(equal(row_totals(moves_.value()), 0), NAN, total);
}

}  // namespace goldshard::bounds
