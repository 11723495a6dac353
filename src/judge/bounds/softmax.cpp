#include "judge/bounds/softmax.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "judge/bounds/exponential.hpp"
#include "judge/bounds/rules.hpp"
#include "judge/bounds/sums.hpp"

namespace goldshard::bounds {
namespace {

Tensor top_of(const Bounded& x) {
  const Tensor top = unsqueeze(max(x.value(), -1), -1);
  return goldshard::select(equal(top, -HUGE_VAL), 0, top);
}

// A relative error of the exponential is an error of the score. Kernels round its argument too.
// `powers` have only the roundings of their results.
Bounded with_errors_of_powers(const Bounded& scores, const Bounded& powers) {
  const auto element = [all = scores.numbers(), e = powers.numbers()](std::int64_t i) {
    Number s = all[i];
    const double power = e.fields[0][i];
    const Number own = e.due(through(power, rounded({s.value}), power, power));
    // Where the floor counts, the share is too small to matter to the others.
    const double per_size = 1 / std::max(own.value, own.worst);
    s.worst += own.worst * per_size;
    s.variance += own.variance * per_size * per_size;
    s.in_all += own.in_all * per_size * per_size;
    return s;
  };
  return {scores.shape(), numel(scores.shape()), [&](std::int64_t) { return element; },
          scores.may_share_in_rows()};
}

// A share is highest when its own score is high and all others are low. Dividing a bounded
// exponential by a bounded sum would lose that, and all bounds once scores are uncertain by 1.
template <bool is_tame>
Bounded moves_of(const Bounded& scores, const Tensor& powers, const Tensor& totals) {
  const auto raised = [](double x, double exp_of_x, double by) {
    return is_tame ? exp_of_x + exp_of_x * by * growth_over(by) : exponential(x + by);
  };
  const auto moved = [&](double sign) {
    const Fresh<double> out = allocate<double>(scores.shape());
    for_each_index({0, powers.numel()}, [=, all = scores.numbers(), e = data_of<double>(powers),
                                         to = out.data](std::int64_t i) {
      // The limit keeps exp from overflowing.
      to[i] = raised(all[i].value, e[i], sign * std::min(all[i].worst, 300.0));
    });
    return out.tensor;
  };
  const Tensor highs = moved(1);
  const Tensor lows = moved(-1);
  const Tensor all_highs = row_totals(highs);
  const Tensor all_lows = row_totals(lows);
  const std::int64_t width = scores.shape().back();
  const auto of_row = [&](std::int64_t row) {
    const auto [top_reach] = totals_of<0, 1>(width, [=, all = scores.numbers()](std::int64_t i) {
      const Number s = all[row * width + i];
      const double own = reach(s);
      return std::array{s.value == 0 ? own : 0};
    });
    return [raised, top_reach = top_reach, all = scores.numbers(), e = data_of<double>(powers),
            high = data_of<double>(highs), low = data_of<double>(lows),
            all_high = data_of<double>(all_highs)[row], all_low = data_of<double>(all_lows)[row],
            per_total = 1 / data_of<double>(totals)[row]](std::int64_t i) {
      const Number s = all[i];
      const double p = e[i] * per_total;
      const double worst = std::max(high[i] / (high[i] + std::max(all_low - low[i], 0.0)) - p,
                                    p - low[i] / (low[i] + std::max(all_high - high[i], 0.0)));
      // The slope of the chord to where its score has risen, and the top one has fallen.
      const double gap = reach(s) + top_reach;
      const double steep = raised(s.value, e[i], gap) * per_total / gap;
      const double slope = is_tame || gap < 1 ? p * (1 + gap) : steep;
      const double variance = std::min(slope * slope * s.variance, 1.0);
      const double common = variance * s.in_all / s.variance;
      return s.value == -HUGE_VAL ? Number{}
                                  : Number{p, worst, variance, 0, s.variance == 0 ? 0 : common};
    };
  };
  return {scores.shape(), width, of_row, false};
}

}  // namespace

Bounded shifted(const Bounded& x) {
  return x - Bounded(top_of(x));
}

Softmax::Softmax(const Bounded& scores, DType dtype) : dtype_(dtype), top_(top_of(scores)) {
  const Bounded lowered = stored(scores - Bounded(top_), dtype);
  const Tensor exponentials = lowered.tensor([](const Number& n) { return exponential(n.value); });
  const Bounded powers = stored(Bounded(exponentials).rounded(), dtype);
  scores_ = with_errors_of_powers(lowered, powers);
  total_ = stored(row_sum(exactly(powers)), dtype).map([](const Number& n) {
    return n.value == 0 ? Number{1} : n;
  });
  moves_ = (largest_error(scores_) < 0.5 ? moves_of<true> : moves_of<false>)(scores_, exponentials,
                                                                             total_.value());
}

// The error is m - p · Σ m, for the moves m.
Bounded Softmax::shares() const {
  const Tensor totals = row_totals(moves_.variance());
  const Bounded balanced(moves_.shape(), moves_.shape().back(), [&](std::int64_t row) {
    return [all = data_of<double>(totals)[row], moves = moves_.numbers()](std::int64_t i) {
      Number n = moves[i];
      const double own = n.variance;
      n.in_row = n.value * n.value * std::max(all - own, 0.0);
      n.variance = std::min(own * (1 - n.value) * (1 - n.value) + n.in_row, n.worst * n.worst);
      n.in_row = std::min(n.in_row, n.variance);
      n.in_all = own == 0 ? 0 : n.variance * n.in_all / own;
      return n;
    };
  });
  return balanced * (exactly(total_) / total_);
}

Bounded Softmax::unbalanced() const {
  return stored(exactly(moves_), dtype_);
}

// The moves add Σ m · (v - mean). However large they are, the mean stays among the values.
Bounded Softmax::mean_of(const Tensor& values, const Tensor& keys, const SumForm& form) const {
  const Bounded mean = matmul(unbalanced(), Bounded(values), form) * (exactly(total_) / total_);
  const Tensor middle = unsqueeze(goldshard::mean(values, 0), 0);
  const Tensor v = values - middle;
  const Tensor y = mean.value() - middle;
  const Tensor moves = form.understates
                           ? moves_.variance()
                           : moves_.variance() * goldshard::transpose(copies_of_rows(keys));
  const Tensor all = row_totals(moves);
  const Tensor extent = maximum(max(v, 0) - y, y - min(v, 0));
  // Where one key has all the weight, these cancel so far that their own rounding counts.
  const Tensor squares = plain_product(moves, v * v) + y * y * all;
  // So the move of that key is lost beside its share of 1. It counts if the key is a sink.
  const Tensor lost = minimum(row_totals(moves_.worst()), 0x1p-50) * abs(y);
  const std::array fields{
      minimum(plain_product(moves_.worst(), abs(v)) + lost, extent).to_vector(),
      maximum(squares * (1 + 0x1p-48) - 2 * y * plain_product(moves, v), 0).to_vector(),
      share_of_one_direction(moves, v, form).to_vector(),
      share_of_all(moves_.in_all(), moves_.variance(), form).to_vector()};
  return with_errors(mean, {mean.shape(), [&, width = values.size(1)](std::int64_t i) {
                              const auto& [worst, variances, in_row, in_all] = fields;
                              const double variance = std::min(variances[i], worst[i] * worst[i]);
                              return Number{0, worst[i], variance, variance * in_row[i / width],
                                            variance * in_all[i / width]};
                            }});
}

Tensor Softmax::true_log_sum() const {
  return top_ + log(total_).value();
}

Bounded Softmax::log_sum() const {
  const Bounded of_scores = row_sum(exactly(moves_) * error_of(scores_));
  const Bounded total = with_errors(Bounded(top_) + stored(log(total_), dtype_), of_scores);
  return select(equal(row_totals(moves_.value()), 0), NAN, total);
}

}  // namespace goldshard::bounds
