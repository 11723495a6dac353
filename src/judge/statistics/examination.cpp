// Holds a tensor to the tests of docs/tolerances.md, in one pass over its rows.
//
// 1. Each element's error is measured against its own tolerance. An error of 0.03 where σ is 0.001,
//    among a million elements, is 30 σ where 6.4 are allowed, so its ratio is 4.7.
// 2. The same elements go to `RowTests`, which finds what no single one shows: errors that are all
//    a little too large, or that all lean one way.
// 3. The test with the highest ratio is reported, and the finest resolution of any.

#include "judge/statistics/examination.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>

#include "core/vectorized.hpp"
#include "judge/bounds/roundings.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

constexpr double least_stddev = 0x1p-149;

std::vector<Reader> readers_of(const Tensor& actual, const Expectation& expected) {
  std::vector fields{actual, expected.value, expected.error_stddev, expected.peak, expected.in_all};
  if (const auto& detail = expected.detail)
    fields.insert(fields.end(), {detail->worst, detail->in_row});
  for (Tensor& x : fields)
    x = broadcast_to(is_float(x.dtype()) ? x : cast(x, DType::f64), actual.shape());
  return {fields.begin(), fields.end()};
}

}  // namespace

void Examination::Elements::add_later(const Elements& later) {
  if (not_finite.outliers == 0) not_finite.worst = later.not_finite.worst;
  not_finite.outliers += later.not_finite.outliers;
  const std::int64_t outliers = worst.outliers + later.worst.outliers;
  const double resolution = std::min(worst.resolution, later.worst.resolution);
  if (later.worst.ratio > worst.ratio) worst = later.worst;
  worst.outliers = outliers;
  worst.resolution = resolution;
  has_values = has_values || later.has_values;
  has_nans = has_nans || later.has_nans;
  has_infinities = has_infinities || later.has_infinities;
}

void Examination::Elements::note(std::int64_t index, double value, double wanted,
                                 double tolerance) {
  const double error = std::abs(value - wanted);
  if (!std::isfinite(error)) {
    if (!arrays::same(value, wanted) && not_finite.outliers++ == 0) not_finite.worst = index;
    (std::isnan(wanted) ? has_nans : has_infinities) = true;
    return;
  }
  const double ratio = error == 0 ? 0 : error / tolerance;
  worst.outliers += ratio > 1 ? 1 : 0;
  if (ratio <= worst.ratio) return;
  worst.error = worst.worst_error = error;
  worst.tolerance = worst.worst_tolerance = tolerance;
  worst.ratio = ratio;
  worst.worst = index;
}

Examination::Examination(const Shape& shape, double drift, bool has_detail)
    : count_(numel(shape)),
      width_(shape.empty() ? 1 : shape.back()),
      limit_(element_limit(count_)),
      has_detail_(has_detail),
      rows_(shape, drift, has_detail) {}

Later Examination::measure(std::int64_t first, const Tensor& actual, const Expectation& expected) {
  return measure(readers_of(actual, expected), {0, actual.numel()}, first);
}

void Examination::measure(const Tensor& actual, const Expectation& expected) {
  const std::vector<Reader> readers = readers_of(actual, expected);
  in_order(count_, elementwise_grain, [&](Range part) { return measure(readers, part, 0); });
}

// The readers' element i is the tensor's element i + offset.
Later Examination::measure(const std::vector<Reader>& readers, Range part, std::int64_t offset) {
  if (part.size() == 0) return [] {};
  const Range own{part.begin + offset, part.end + offset};
  const std::int64_t first_row = own.begin / width_;
  std::vector<RowTests::Views> rows((own.end - 1) / width_ + 1 - first_row);
  Elements found;
  found.worst.ratio = worst_so_far_;  // A lesser one need not be noted.
  std::array<Chunk<double>, 7> scratch;
  RowTests::Elements kept;
  RowTests::Elements::Array tolerances;
  for (std::int64_t first = own.begin; first < own.end; first += RowTests::Elements::most) {
    const Range range{first, std::min(first + RowTests::Elements::most, own.end)};
    Chunks in{};
    for (std::size_t k = 0; k < in.size(); ++k) {
      const Range local{range.begin - offset, range.end - offset};
      in[k] = k < readers.size() ? readers[k].read(local, scratch[k]) : in[3];
    }
    kept.size = range.size();
    const bool needs_a_look = measure(in, kept, tolerances.data(), found);
    for (std::int64_t i = 0; needs_a_look && i < range.size(); ++i)
      found.note(range.begin + i, in[0][i], in[1][i], tolerances[i]);
    for (std::int64_t row = range.begin / width_; row * width_ < range.end; ++row) {
      rows_.gather(kept,
                   {std::max(row * width_, range.begin) - range.begin,
                    std::min((row + 1) * width_, range.end) - range.begin},
                   rows[row - first_row]);
    }
  }
  return [this, found, first_row, end = own.end, rows = std::move(rows)] {
    all_.add_later(found);
    worst_so_far_ = all_.worst.ratio;
    for (std::int64_t row = first_row; const RowTests::Views& more : rows) {
      rows_.extend(open_row_, more);
      if (++row * width_ <= end) rows_.add_row(row - 1, std::exchange(open_row_, {}));
    }
  };
}

// Fills `kept` and `tolerances`. Returns whether an element is not finite, is beyond its tolerance,
// or is the worst so far.
bool Examination::measure(const Chunks& in, RowTests::Elements& kept, double* tolerances,
                          Elements& found) const {
  const double uncapped = has_detail_ ? 0 : HUGE_VAL;
  const double least_share = has_detail_ ? 0 : usual_share;
  constexpr double tiny = 0x1p-1000;  // Tells a value with an infinite tolerance from a zero.
  RowTests::Elements::Array ratios;
  RowTests::Elements::Array sharpness;  // 1 over the resolution.
  for_each_index({0, kept.size}, [=, limit = limit_, &kept, &ratios, &sharpness](std::int64_t i) {
    const auto larger = [](double a, double b) { return a > b ? a : b; };
    const auto smaller = [](double a, double b) { return a < b ? a : b; };
    const auto [actual, right, given_stddev, given_peak, in_all, worst, in_row] =
        std::array{in[0][i], in[1][i], in[2][i], in[3][i], in[4][i], in[5][i], in[6][i]};
    const double stddev = larger(given_stddev, least_stddev);
    const double peak = larger(given_peak, least_stddev);
    const double reach = limit * peak;
    const double tolerance = smaller(worst + uncapped, reach);
    const double size = std::abs(actual - right);
    const double ratio = size / tolerance;
    const double least = std::abs(right) / tolerance + tiny;
    tolerances[i] = tolerance;
    ratios[i] = size < HUGE_VAL ? larger(ratio, 0) : HUGE_VAL;
    sharpness[i] = (size < HUGE_VAL ? right : 0) == 0 ? 0 : least;
    // Structural zeros would dilute the rest, and one outlier is for the test of elements.
    const bool counts = (size + peak < HUGE_VAL ? size + std::abs(right) : 0) > 0;
    const double error = std::copysign(smaller(size, reach), actual - right);
    const double common = larger(in_all, least_share * stddev);
    kept.value[i] = counts ? right : 0;
    kept.error[i] = counts ? error : 0;
    kept.error_stddev[i] = counts ? stddev : 0;
    kept.peak[i] = counts ? peak : 0;
    kept.in_row[i] = counts ? in_row : 0;
    kept.in_all[i] = counts ? common : 0;
  });
  const auto [highest, sharpest] = totals_of<0, 2>(kept.size, [&](std::int64_t i) {
    return std::array{ratios[i], sharpness[i]};
  });
  found.has_values = found.has_values || sharpest > 0;
  if (sharpest > tiny) found.worst.resolution = std::min(found.worst.resolution, 1 / sharpest);
  return highest > std::min(1.0, found.worst.ratio);
}

Mismatch Examination::finish() {
  if (open_row_[0].count > 0) rows_.add_row(0, open_row_);  // A vector that lacks its last piece.
  if (all_.not_finite.outliers > 0) return all_.not_finite;
  Mismatch element = all_.worst;
  const Mismatch together = rows_.finish();
  if (together.ratio > element.ratio || element.ratio == 0) element.take_test(together);
  element.lean = together.lean;
  // A tensor of zeros has no scale to be wrong by, and no factor is finer than an f32's rounding.
  const double finest = std::min(together.resolution, element.resolution);
  element.resolution = all_.has_values ? std::max(finest, bounds::storing(DType::f32).unit) : 0;
  // NaNs agree whatever made them.
  if (count_ == 0 || (all_.has_nans && !all_.has_values && !all_.has_infinities))
    element.resolution = HUGE_VAL;
  return element;
}

}  // namespace goldshard
