#include "judge/statistics/mismatch.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "core/vectorized.hpp"
#include "judge/bounds/roundings.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/examination.hpp"
#include "judge/statistics/narrow.hpp"
#include "tensor/reader.hpp"

namespace goldshard {
namespace {

using Test = Mismatch::Test;

// Values are like a mistake if they are so many times closer to it than to the truth.
constexpr double closer = 5;
constexpr std::size_t least_values = 32;

// It is 0 if a few large gaps outweigh the rest.
double ratio_of(const Distances::Sums& sums) {
  constexpr double least_gaps = 10;
  if (sums.from_truth == 0 || sums.between * sums.between < least_gaps * sums.between_squared)
    return 0;
  return std::sqrt(sums.from_truth / sums.from_other) / closer;
}

// Errors that are independent of the mistake are about as far from it as from the truth. A few
// values, or many equal ones, could still agree by chance.
Mismatch likeness_of(const Distances& all, std::int64_t count) {
  const double ratio = std::max(ratio_of(all.views[0]), ratio_of(all.views[1]));
  if (all.telling.size() < least_values || ratio == 0) return {};
  const double error = std::sqrt(all.views[0].from_truth / static_cast<double>(count));
  return {Test::likeness, error, error / ratio, ratio};
}

}  // namespace

// Of that many Gaussian errors, one would exceed it in about one tensor of 10,000.
double element_limit(std::int64_t count) {
  return std::sqrt(2 * std::log(1000 * static_cast<double>(std::max<std::int64_t>(count, 1))));
}

Mismatch mismatch(const Tensor& actual, const Expectation& expected) {
  Examination all(actual.shape(), expected.drift, expected.detail.has_value());
  all.measure(actual, expected);
  return all.finish();
}

Mismatch mismatch(const Tensor& actual, const Expectation& expected, DType dtype) {
  return unless_cut(stored_as(mismatch(actual, expected), dtype), actual, expected.value, dtype);
}

Mismatch stored_as(Mismatch found, DType dtype) {
  if (arrays::is_narrow(dtype) && found.resolution > 0)
    found.resolution = std::max(found.resolution, bounds::storing(dtype).unit);
  return found;
}

Mismatch unless_cut(Mismatch found, const Tensor& actual, const Tensor& right, DType dtype) {
  if (!arrays::is_narrow(dtype) || found.fails()) return found;
  const Tensor values = reshape(actual, {actual.numel()});
  const Tensor truth = reshape(broadcast_to(right, actual.shape()), {actual.numel()});
  Distances all;
  in_order(values.numel(), elementwise_grain, [&](Range part) -> Later {
    const Tensor own = slice(truth, 0, part);
    return [&all, more = Distances(slice(values, 0, part), own, truncated(own, dtype), dtype)] {
      all += more;
    };
  });
  const Mismatch cut = likeness_of(all, values.numel());
  if (cut.fails()) found.take_test(cut);
  return found;
}

Tensor with_ours_as_true(const Tensor& actual, const Tensor& ours, const Expectation& expected) {
  const Fresh<double> out = allocate<double>(actual.shape());
  const auto reader = [&](const Tensor& x) { return Reader(broadcast_to(x, actual.shape())); };
  const std::array readers{reader(actual), reader(ours), reader(expected.value),
                           reader(expected.detail.value().worst)};
  std::array<Chunk<double>, 4> scratch;
  for_each_chunk({0, actual.numel()}, [&](Range range) {
    const auto in = [&](std::size_t k) { return readers[k].read(range, scratch[k]); };
    for_each_index({0, range.size()}, [x = in(0), own = in(1), right = in(2), most = in(3),
                                       to = out.data + range.begin](std::int64_t i) {
      const double if_far = arrays::same(x[i], own[i]) ? right[i] : x[i];
      to[i] = std::abs(x[i] - right[i]) <= most[i] ? x[i] : if_far;
    });
  });
  return out.tensor;
}

Mismatch likeness(const Tensor& actual, const Tensor& right, const Tensor& mistaken, DType dtype) {
  return likeness_of({actual, right, mistaken, dtype}, actual.numel());
}

Distances::Distances(const Tensor& actual, const Tensor& right, const Tensor& mistaken,
                     DType dtype) {
  const double least_normal = dtype == DType::f16 ? 0x1p-14 : 0x1p-126;
  const Reader values(actual);
  const Reader truth(broadcast_to(cast(right, dtype), actual.shape()));
  const Reader other(broadcast_to(cast(mistaken, dtype), actual.shape()));
  std::array<Chunk<double>, 3> scratch;
  for_each_chunk({0, actual.numel()}, [&](Range range) {
    const double* y = truth.read(range, scratch[1]);
    // The value, the truth and the mistake, or zeros where they do not count.
    const auto at = [=, x = values.read(range, scratch[0]),
                     z = other.read(range, scratch[2])](std::int64_t i) {
      // Among subnormals, an underflow on the way looks like truncation.
      const double size = y[i] == 0 ? 1 : std::abs(y[i]);
      const bool counts = (std::abs(x[i] + y[i] + z[i]) < HUGE_VAL ? size : 0) >= least_normal;
      // The mistake was computed in f32. A correct kernel may round as that did, or cancel to zero.
      const bool tells = (z[i] == 0 ? 0 : std::abs(z[i] - y[i])) > 0x1p-20 * std::abs(y[i]);
      const double wrong = tells ? z[i] : y[i];
      return std::array{counts ? x[i] : 0, counts ? y[i] : 0, counts ? wrong : 0};
    };
    const auto more = totals_of<8, 0>(range.size(), [at](std::int64_t i) {
      using arrays::square;
      const auto [value, wanted, wrong] = at(i);
      const double unit = wanted == 0 ? 0 : square(1 / wanted);
      const double error = square(value - wanted);
      const double rest = square(value - wrong);
      const double gap = square(wanted - wrong);
      return std::array{error,        rest,        gap,        square(gap),
                        error * unit, rest * unit, gap * unit, square(gap * unit)};
    });
    Distances own;
    own.views = {{{more[0], more[1], more[2], more[3]}, {more[4], more[5], more[6], more[7]}}};
    *this += own;
    for (std::int64_t i = 0; more[2] > 0 && telling.size() < least_values && i < range.size();
         ++i) {
      if (at(i)[1] != at(i)[2]) telling.insert(std::abs(y[i]));
    }
  });
}

void Distances::operator+=(const Distances& more) {
  for (std::size_t k = 0; k < views.size(); ++k) {
    for (const auto field :
         {&Sums::from_truth, &Sums::from_other, &Sums::between, &Sums::between_squared})
      views[k].*field += more.views[k].*field;
  }
  if (telling.size() < least_values) telling.insert(more.telling.begin(), more.telling.end());
}

// The rest of the whole can only add to the distance from the mistake.
bool Distances::are_unlike_given(const Distances& part) const {
  const auto is_unlike = [&](std::size_t k) {
    return views[k].from_truth <= closer * closer * part.views[k].from_other;
  };
  return is_unlike(0) && is_unlike(1);
}

Mismatch bitwise_mismatch(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> values = actual.to_vector();
  const std::vector<double> wanted = expected.to_vector();
  Mismatch result{Mismatch::Test::bits};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const bool zeros_differ = values[i] == 0 && std::signbit(values[i]) != std::signbit(wanted[i]);
    if (arrays::same(values[i], wanted[i]) && !zeros_differ) continue;
    const double difference = std::abs(values[i] - wanted[i]);
    const double error = std::isnan(difference) ? HUGE_VAL : difference;
    if (result.outliers++ > 0 && error <= result.error) continue;
    result = {result.test, error, 0, HUGE_VAL, static_cast<std::int64_t>(i), result.outliers};
  }
  return result;
}

Tensor without(const std::optional<Tensor>& padding, const Tensor& x) {
  return padding ? select(*padding, 0, x) : x;
}

std::string to_string(Test test) {
  constexpr std::array names{"element", "rms",  "one-sided", "likeness", "shape",
                             "finite",  "bits", "dtype",     "grant"};
  return names.at(static_cast<std::size_t>(test));
}

std::string describe(const Mismatch& found) {
  const std::string rows = found.rows.empty() ? "" : " over " + found.rows;
  const std::string figures =
      text(brief(found.error), ", and rounding allows ", brief(found.tolerance), ".");
  if (found.test == Test::element) return "Its worst element's error is " + figures;
  if (found.test == Test::rms) return text("Its root mean square error", rows, " is ", figures);
  if (found.test == Test::one_sided)
    return text("Its values", rows, " have a relative bias of ", figures);
  if (found.test == Test::grant) {
    return text("It is off by ", brief(100 * found.error),
                "%, and reduced precision may cost at most ", brief(100 * found.tolerance),
                "% unless you allow it.");
  }
  if (found.test != Test::likeness) return "";
  return "The error is small, but matches that mistake too closely to be rounding.";
}

std::string brief(double value, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                                       std::chars_format::general, digits)
                             .ptr};
}

}  // namespace goldshard
