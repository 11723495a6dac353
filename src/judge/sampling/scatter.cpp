// Finds σ from a few samples.
//
// 1. An element's own samples give a poor σ, so they are pooled too. Errors are scaled by the size
//    that they have in their row and column, and averaged among elements of the same binade. That
//    is right for sums, whose errors ignore their values, and for products, whose errors follow
//    them. σ is the larger of the two estimates.
// 2. For two independent samples a and b with the covariance C, the mean of (a · b)² is the square
//    of C's Frobenius norm. That norm bounds the variance in any one direction, and so the part of
//    σ that a row or the whole may share.

#include "judge/sampling/scatter.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "judge/bounds/bounded.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard::sampling {
namespace {

using arrays::square;

// A sample that has left a function's domain says nothing.
const double* finite(const Reader& reader, Range range, Chunk<double>& scratch) {
  const double* given = reader.read(range, scratch);
  for_each_index({0, range.size()}, [=, to = scratch.data()](std::int64_t i) {
    to[i] = std::abs(given[i]) < HUGE_VAL ? given[i] : 0;
  });
  return scratch.data();
}

Fresh<double> own_stddevs(const Shape& shape, const std::vector<Reader>& samples) {
  Fresh<double> out = allocate<double>(shape);
  const double share = 1 / static_cast<double>(samples.size());
  parallel_for(numel(shape), elementwise_grain, [&](Range part) {
    Chunk<double> scratch;
    for_each_chunk(part, [&](Range range) {
      double* to = out.data + range.begin;
      std::fill_n(to, range.size(), 0.0);
      for (const Reader& sample : samples) {
        for_each_index({0, range.size()}, [=, e = finite(sample, range, scratch)](std::int64_t i) {
          to[i] += e[i] * e[i];
        });
      }
      for_each_index({0, range.size()}, [=](std::int64_t i) { to[i] = std::sqrt(to[i] * share); });
    });
  });
  return out;
}

// `own` becomes the peak, if the few samples' σ is made `longer`.
Tensor pool(const double* truth, const Fresh<double>& own, double longer) {
  const Tensor typical = contiguous(arrays::typical_size(own.tensor));
  const float* usual = data_of<float>(typical);
  const std::int64_t count = typical.numel();
  constexpr std::size_t none = 256;
  std::vector<std::uint16_t> binades(count);
  // Neighbours add to different totals, and so do not wait for each other.
  std::array<std::array<std::array<double, 2>, none + 1>, 4> totals{};
  for_each_chunk({0, count}, [&](Range range) {
    Chunk<double> shares;
    for_each_index(range, [=, sizes = own.data, binade = binades.data(),
                           share = shares.data()](std::int64_t i) {
      const auto bits =
          std::bit_cast<std::uint32_t>(static_cast<float>(std::abs(truth[i])) / usual[i]);
      binade[i] = usual[i] > 0 ? bits >> 23 & 255 : none;
      share[i - range.begin] = square(sizes[i] / usual[i]);
    });
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      totals[i & 3][binades[i]][0] += shares[i - range.begin];
      ++totals[i & 3][binades[i]][1];
    }
  });
  std::array<double, none + 1> sizes{};
  for (std::size_t k = 0; k < none; ++k) {
    const auto all = [&](int j) {
      return totals[0][k][j] + totals[1][k][j] + totals[2][k][j] + totals[3][k][j];
    };
    sizes[k] = std::sqrt(all(0) / std::max(all(1), 1.0));
  }
  const Fresh<double> out = allocate<double>(typical.shape());
  parallel_for(count, elementwise_grain, [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      const double pooled = usual[i] * sizes[binades[i]];
      out.data[i] = std::max(own.data[i], pooled);
      own.data[i] = std::max(own.data[i] * longer, pooled);
    }
  });
  return out.tensor;
}

// Of each sample with the next, and with itself: as they are, and in units of σ.
using Products = std::vector<std::array<double, 4>>;

Products products_of(const std::vector<Reader>& samples, const double* stddev, Range row) {
  Products all(samples.size());
  std::array<Chunk<double>, 3> scratch;
  for_each_chunk(row, [&](Range range) {
    double* weight = scratch[2].data();
    for_each_index({0, range.size()}, [=, own = stddev + range.begin](std::int64_t i) {
      weight[i] = own[i] > 0x1p-500 ? 1 / (own[i] * own[i]) : 0;
    });
    const double* a = finite(samples.back(), range, scratch[1]);
    for (std::size_t s = 0; s < samples.size(); ++s) {
      const double* b = finite(samples[s], range, scratch[s % 2]);
      const auto more = totals_of<4, 0>(range.size(), [=](std::int64_t i) {
        return std::array{a[i] * b[i], b[i] * b[i], a[i] * b[i] * weight[i],
                          b[i] * b[i] * weight[i]};
      });
      for (std::size_t k = 0; k < more.size(); ++k) all[s][k] += more[k];
      a = b;
    }
  });
  return all;
}

// The share of the variance that lies in one direction, apart from what `diagonal` accounts for.
double one_direction(const Products& products, const std::array<double, 2>& diagonal = {}) {
  double share = 0;
  const auto count = static_cast<double>(products.size());
  for (std::size_t view = 0; view < 2; ++view) {
    double squares = -diagonal[view];
    double trace = 0;
    for (const auto& sample : products) {
      squares += square(sample[2 * view]);
      trace += sample[2 * view + 1];
    }
    if (squares > 0 && trace > 0) share = std::max(share, std::sqrt(squares * count) / trace);
  }
  return share;
}

// A product of two samples is often small by chance, so half as much again is granted. Fewer
// samples get less: too small a share only leads to more of them, but too large a one could pass a
// fault.
double part_of_stddev(double share_of_variance, std::size_t samples) {
  const double margin = 1.5 * std::cbrt(static_cast<double>(samples) / full_samples);
  return std::min(margin * std::sqrt(share_of_variance), 1.25);
}

void find_shares(const std::vector<Reader>& samples, Scatter& found) {
  const std::int64_t width = row_length(found.stddev);
  const auto rows = std::ssize(found.in_row);
  Products whole(samples.size());
  std::array<double, 2> diagonal{};
  double usual = 0;
  for (std::int64_t row = 0; row < rows; ++row) {
    const Products own =
        products_of(samples, data_of<double>(found.stddev), {row * width, (row + 1) * width});
    found.in_row[row] = one_direction(own);
    usual += square(found.in_row[row]) / static_cast<double>(rows);
    for (std::size_t s = 0; s < own.size(); ++s) {
      for (std::size_t k = 0; k < 4; ++k) whole[s][k] += own[s][k];
      for (std::size_t view = 0; view < 2; ++view) diagonal[view] += square(own[s][2 * view]);
    }
  }
  const bool is_vector = found.stddev.ndim() < 2;
  for (double& share : found.in_row)
    share = is_vector ? 0 : part_of_stddev(std::max(share, std::sqrt(usual)), samples.size());
  found.in_all =
      std::max(part_of_stddev(is_vector ? one_direction(whole) : one_direction(whole, diagonal),
                              samples.size()),
               usual_share);
}

}  // namespace

Scatter scatter_of(const Tensor& truth, const std::vector<Tensor>& errors) {
  const std::vector<double> unshared(truth.numel() / row_length(truth));
  if (errors.empty() || truth.numel() == 0) {
    const Tensor none = bounds::Bounded(truth).worst();
    return {none, none, unshared};
  }
  const std::vector<Reader> samples(errors.begin(), errors.end());
  const Tensor values = contiguous(truth);
  const Fresh<double> peak = own_stddevs(truth.shape(), samples);
  const double z = element_limit(truth.numel());
  const double longer = students_limit(z, full_samples) / z;
  Scatter found{pool(data_of<double>(values), peak, longer), peak.tensor, unshared};
  find_shares(samples, found);
  return found;
}

}  // namespace goldshard::sampling
