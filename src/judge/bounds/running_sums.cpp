// Sums whose terms are at hand. They are also added in their order in f32: terms that differ by
// less than the total's last place all round the same way, and how much that costs is known only by
// trying.

#include "judge/bounds/running_sums.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/bounds/terms.hpp"

namespace goldshard::bounds {
namespace {

// What is known of a sum: the totals of `addends_of` its terms, and then what depends on their
// order.
namespace at {
enum : std::size_t { count = 7, value, peak, in_order, end };
}
using Known = std::array<double, at::end>;

template <bool is_along_a_row>
std::array<double, at::count> addends_of(const Number& term) {
  return {std::abs(term.value) + term.worst,
          term.value * term.value + term.variance,
          term.worst,
          term.variance,
          term.in_all,
          signed_stddev(term),
          is_along_a_row ? std::sqrt(term.in_row) : term.in_row};
}

void advance(double term, double& value, double& peak, float& in_order) {
  value += term;
  peak = peak < std::abs(value) ? std::abs(value) : peak;
  in_order += static_cast<float>(term);
}

// The sum is one of `sums` in its tensor.
Number total_from(const Known& known, bool is_along_a_row, double sums, const SumForm& form) {
  const auto [magnitude, squares, worst, variance, in_all, if_scaled, of_row, count, value, peak,
              in_order] = known;
  const Number errors{0, worst, variance, is_along_a_row ? 0 : of_row, in_all};
  const Terms terms{value, magnitude, squares, errors, if_scaled, is_along_a_row ? of_row : 0,
                    peak};
  const Number plain = total_of(terms, count, sums);
  const double tried = std::abs(in_order) < HUGE_VAL ? std::abs(in_order - value) : 0;
  Number total = leaning(plain, 2 * tried);
  total.worst = std::max(plain.worst, worst + 2 * tried);
  return count == 0 ? total : in_form(total, terms, count, 0, form);
}

Bounded sums_of_rows(const Bounded& x, std::int64_t width, const Shape& result,
                     const SumForm& form) {
  std::vector<Known> sums(numel(result));
  parallel_for(std::ssize(sums), 1 + elementwise_grain / (width + 1), [&](Range rows) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const auto term = [all = x.numbers(), first = row * width](std::int64_t i) {
        return all[first + i];
      };
      const auto totals = totals_of<at::count, 0>(
          width, [term](std::int64_t i) { return addends_of<true>(term(i)); });
      double value = 0;
      double peak = 0;
      float in_order = 0;
      for (std::int64_t i = 0; i < width; ++i) advance(term(i).value, value, peak, in_order);
      const std::array<double, 4> rest{static_cast<double>(width), value, peak, in_order};
      std::copy(rest.begin(), rest.end(),
                std::copy(totals.begin(), totals.end(), sums[row].begin()));
    }
  });
  return {result, [&, among = OneOfBlocks::elements(result)](std::int64_t i) {
            return total_from(sums[i], true, among, form);
          }};
}

}  // namespace

RunningSums::RunningSums(Shape shape)
    : shape_(std::move(shape)), stride_(numel(shape_) + 40), known_(at::end * stride_) {}

void RunningSums::add(Range sums, Bounded::Numbers terms, std::int64_t first, bool counts_zeros) {
  const double of_zero = counts_zeros ? 1 : 0;
  for_each_index(sums, [=, known = known_.data(), size = stride_](std::int64_t i) {
    const auto own = [=](std::size_t k) -> double& { return known[k * size + i]; };
    const Number term = terms[first + i - sums.begin];
    const auto addends = addends_of<false>(term);
#pragma GCC unroll 8
    for (std::size_t k = 0; k < addends.size(); ++k) own(k) += addends[k];
    own(at::count) += addends[0] == 0 ? of_zero : 1;
    auto in_order = static_cast<float>(own(at::in_order));
    advance(term.value, own(at::value), own(at::peak), in_order);
    own(at::in_order) = in_order;
  });
}

void RunningSums::add_rows(const Bounded& terms) {
  const std::int64_t size = numel(shape_);
  for (std::int64_t row = 0; row < terms.shape()[0]; ++row)
    add({0, size}, terms.numbers(), row * size, true);
}

Bounded RunningSums::totals(const SumForm& form) const {
  return {shape_, [form, all = known_.data(), size = stride_,
                   among = OneOfBlocks::elements(shape_)](std::int64_t i) {
            Known known;
#pragma GCC unroll 16
            for (std::size_t k = 0; k < known.size(); ++k) known[k] = all[k * size + i];
            return total_from(known, false, among, form);
          }};
}

Bounded sum(const Bounded& x, int axis, const SumForm& form) {
  const Shape& shape = x.shape();
  if (axis < 0) axis += static_cast<int>(shape.size());
  const std::int64_t count = shape[axis];
  const std::int64_t stride = numel({shape.begin() + axis + 1, shape.end()});
  const Shape result = without_axis(shape, axis);
  if (stride == 1) return sums_of_rows(x, count, result, form);
  RunningSums sums(result);
  // Neighbouring sums go together, so that memory is read in runs.
  parallel_for(numel(result), 256, [&](Range range) {
    for (std::int64_t first = range.begin; first < range.end;) {
      const Range run{first, std::min(range.end, first + stride - first % stride)};
      const std::int64_t start = first / stride * count * stride + first % stride;
      for (std::int64_t k = 0; k < count; ++k) sums.add(run, x.numbers(), start + k * stride, true);
      first = run.end;
    }
  });
  return sums.totals(form);
}

Bounded scatter_sum(const Bounded& terms, const Tensor& targets, const Shape& shape,
                    const SumForm& form) {
  const std::int64_t width = numel({shape.begin() + 1, shape.end()});
  if (targets.numel() * width != numel(terms.shape()))
    refuse("scatter_sum: each row of terms needs a target");
  RunningSums sums(shape);
  for (std::int64_t row = 0; const std::int64_t target : targets.to_vector<std::int64_t>()) {
    if (target >= shape[0]) refuse("scatter_sum: there is no row ", target);
    if (target >= 0)
      sums.add({target * width, (target + 1) * width}, terms.numbers(), row * width, false);
    ++row;
  }
  return sums.totals(form);
}

Bounded row_sum(const Bounded& x) {
  return reshape(sum(x, -1), with_size(x.shape(), -1, 1));
}

Bounded row_mean(const Bounded& x) {
  return row_sum(x) / static_cast<double>(x.shape().back());
}

}  // namespace goldshard::bounds
