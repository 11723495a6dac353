#include "judge/statistics/rows.hpp"

#include <algorithm>
#include <cmath>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

using arrays::square;

// Each size of block is this many of the last.
constexpr std::int64_t growth = 8;

// The test `rms` holds because a norm concentrates: it exceeds its mean by no more than its largest
// single source of variance allows. In `one-sided`, independent errors average out as 1/√n, so a
// factor far below one element's σ shows. Units of σ reveal small values beside large ones.
template <bool is_vector>
RowTests::Views sums_of(const RowTests::Elements& all, Range part) {
  constexpr std::size_t each = 11;
  const auto terms = [&all](std::int64_t i, double unit, double stddev) {
    const double value = unit * all.value[i];
    const double size = std::abs(value);
    const double error = unit * all.error[i];
    const double peak = unit * all.peak[i];
    const double in_row = unit * all.in_row[i];
    const double in_all = unit * all.in_all[i];
    // A vector may be too short to average out the error of a sampled σ.
    const double lean_variance = square(value * (is_vector ? peak : stddev));
    // Errors are unbiased only to first order, and a value within its error may be lost whole.
    const double bias = stddev * (stddev < size ? stddev : size);
    return std::array<double, each>{
        square(value), square(error), square(stddev), square(in_all), value * error, lean_variance,
        size * in_all, bias,          size * in_row,  square(in_row), peak};
  };
  // The views take turns. Of `peak` the largest counts, and so it does of a vector's `in_row`.
  constexpr std::size_t maxima = is_vector ? 4 : 2;
  const auto both = totals_of<2 * each - maxima, maxima>(
      part.size(), [&all, terms, first = part.begin](std::int64_t i) {
        const double stddev = all.error_stddev[first + i];
        const double counts = stddev > 0 ? 1 : 0;
        const std::array views{terms(first + i, 1, stddev),
                               terms(first + i, 1 / (stddev + (1 - counts)), counts)};
        std::array<double, 2 * each> mixed;
#pragma GCC unroll 32
        for (std::size_t k = 0; k < mixed.size(); ++k) mixed[k] = views[k % 2][k / 2];
        return mixed;
      });
  RowTests::Views views;
  for (std::size_t view = 0; view < 2; ++view) {
    std::array<double, each> own;
    for (std::size_t k = 0; k < each; ++k) own[k] = both[2 * k + view];
    const auto [values, errors, variance, in_all, lean, lean_variance, lean_in_all, bias,
                lean_in_row, of_row, top_peak] = own;
    views[view] = {0,      values, errors,        variance,    in_all,   square(top_peak),
                   of_row, lean,   lean_variance, lean_in_all, 3 * bias, lean_in_row};
  }
  views[0].count = views[1].count = views[1].variance;
  return views;
}

}  // namespace

void RowTests::Sums::operator+=(const Sums& other) {
  for (const auto field :
       {&Sums::count, &Sums::values, &Sums::errors, &Sums::variance, &Sums::in_all, &Sums::lean,
        &Sums::lean_variance, &Sums::lean_in_all, &Sums::lean_bias}) {
    this->*field += other.*field;
  }
  of_element = std::max(of_element, other.of_element);
  of_row = std::max(of_row, other.of_row);
}

// A vector has no rows that share errors, and is tested only as a whole.
RowTests::RowTests(const Shape& shape, double drift, bool knows_rows)
    : rows_(shape.begin(), shape.end() - (shape.empty() ? 0 : 1)),
      drift_(drift),
      knows_rows_(knows_rows),
      row_limit_(element_limit(numel(rows_))) {
  for (const std::int64_t size : rows_) slabs_.emplace_back(shape.back() == 0 ? 0 : size);
}

void RowTests::gather(const Elements& elements, Range part, Views& row) const {
  extend(row, rows_.empty() ? sums_of<true>(elements, part) : sums_of<false>(elements, part));
}

void RowTests::extend(Views& row, const Views& more) const {
  for (std::size_t view = 0; view < 2; ++view) {
    const double of_row = row[view].of_row + more[view].of_row;
    row[view] += more[view];
    row[view].lean_in_row += more[view].lean_in_row;
    if (!rows_.empty()) row[view].of_row = of_row;
  }
}

template <class Name>
void RowTests::test(const Views& group, double limit, bool is_all, Name name) {
  const Sums& plain = group[0];
  if (plain.count == 0) return;
  const auto note = [&](Mismatch::Test test, double error, double ratio) {
    if (ratio > worst_.ratio)
      worst_.take_test({.test = test,
                        .error = error,
                        .tolerance = error / ratio,
                        .ratio = ratio,
                        .rows = name()});
  };
  for (const Sums& sums : group) {
    // The norm of the errors exceeds its mean by no more than their largest common cause does.
    const double cause =
        is_all && !knows_rows_ ? sums.of_element : std::max(sums.of_element, sums.of_row);
    const double norm =
        std::sqrt(sums.variance) + limit * (std::sqrt(cause) + std::sqrt(sums.in_all));
    note(Mismatch::Test::rms, std::sqrt(plain.errors / plain.count), std::sqrt(sums.errors) / norm);
    if (sums.values == 0) continue;
    const double lean =
        limit * std::sqrt(sums.lean_variance + sums.lean_in_all * sums.lean_in_all) +
        sums.lean_bias + drift_ * sums.values;
    note(Mismatch::Test::one_sided, std::abs(sums.lean) / sums.values, std::abs(sums.lean) / lean);
    worst_.resolution =
        std::min({worst_.resolution, norm / std::sqrt(sums.values), lean / sums.values});
  }
}

void RowTests::add_row(std::int64_t index, Views row) {
  for (std::size_t view = 0; view < 2; ++view) {
    if (!rows_.empty()) row[view].lean_variance += row[view].lean_in_row * row[view].lean_in_row;
    all_[view] += row[view];
    std::int64_t rest = index;
    for (auto axis = std::ssize(rows_) - 1; axis >= 0; rest /= rows_[axis--])
      slabs_[axis][rest % rows_[axis]][view] += row[view];
  }
  if (numel(rows_) > 1)
    test(row, row_limit_, false, [&] { return text("the row at ", coordinates(rows_, index)); });
}

Mismatch RowTests::finish() {
  test(all_, element_limit(1), true, [] { return ""; });
  if (all_[1].values > 0) worst_.lean = std::abs(all_[1].lean) / all_[1].values;
  for (std::size_t axis = 0; axis < slabs_.size(); ++axis) {
    std::vector<Views> blocks = std::move(slabs_[axis]);
    for (std::int64_t size = 1; blocks.size() > 1; size *= growth) {
      const double limit = element_limit(std::ssize(blocks));
      std::vector<Views> larger((blocks.size() + growth - 1) / growth);
      for (std::int64_t i = 0; i < std::ssize(blocks); ++i) {
        const Range indices{i * size, std::min((i + 1) * size, rows_[axis])};
        test(blocks[i], limit, false, [&] { return text("indices ", indices, " of axis ", axis); });
        for (std::size_t view = 0; view < 2; ++view) larger[i / growth][view] += blocks[i][view];
      }
      blocks = std::move(larger);
    }
  }
  return worst_;
}

}  // namespace goldshard
