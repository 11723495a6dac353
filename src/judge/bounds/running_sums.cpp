// Sums whose terms are at hand. They are also added in their order in f32: terms that differ by
// less than the total's last place all round the same way, and how much that costs is known only by
// trying.

#include "judge/bounds/running_sums.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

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
  constexpr std::int64_t at_once =
      4;  // A sum in order waits for each addition, so several go together.
  std::vector<Known> sums(numel(result));
  const Bounded::Numbers all = x.numbers();
  const auto add_up = [&](std::int64_t row, auto shares_in_rows) {
    const auto totals = totals_of<at::count, 0>(width, [=](std::int64_t i) {
      Number term = all[row * width + i];
      if constexpr (!shares_in_rows) term.in_row = 0;  // That saves a root.
      return addends_of<true>(term);
    });
    *std::copy(totals.begin(), totals.end(), sums[row].begin()) = static_cast<double>(width);
  };
  parallel_for(
      std::ssize(sums), at_once * (1 + elementwise_grain / at_once / (width + 1)), [&](Range rows) {
        for (std::int64_t first = rows.begin; first < rows.end; first += at_once) {
          std::array<const double*, at_once> terms{};
          for (std::int64_t k = 0; k < at_once; ++k)
            terms[k] = all.fields[0] + std::min(first + k, rows.end - 1) * width;
          std::array<double, at_once> value{};
          std::array<double, at_once> peak{};
          std::array<float, at_once> in_order{};
          for (std::int64_t i = 0; i < width; ++i) {
            for (std::int64_t k = 0; k < at_once; ++k)
              advance(terms[k][i], value[k], peak[k], in_order[k]);
          }
          for (std::int64_t k = 0, row = first; k < at_once && row < rows.end; ++k, ++row) {
            x.may_share_in_rows() ? add_up(row, std::true_type()) : add_up(row, std::false_type());
            std::tie(sums[row][at::value], sums[row][at::peak], sums[row][at::in_order]) =
                std::tie(value[k], peak[k], in_order[k]);
          }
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
  constexpr std::int64_t in_cache = 128;
  for (std::int64_t first = 0; first < size; first += in_cache) {
    for (std::int64_t row = 0; row < terms.shape()[0]; ++row)
      add({first, std::min(first + in_cache, size)}, terms.numbers(), row * size + first, true);
  }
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
