#include "tensor/matmul_estimate.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "tensor/estimates.hpp"
#include "tensor/scratch.hpp"

namespace goldshard {
namespace {

// One operand of a product, handed out chunk by chunk, and what has been learnt of its lines.
class Side {
 public:
  Side(const MatrixView& view, std::int64_t chunk_depth, bool absolute)
      : view_(view), absolute_(absolute), squares_(view.count(), 0.0) {
    if (absolute || is_narrow()) scratch_ = Scratch<float>(view.count() * chunk_depth);
    if (is_narrow()) smallest_.assign(view.count(), ~0U);
  }

  [[nodiscard]] bool is_narrow() const { return view_.dtype() != DType::f32; }
  [[nodiscard]] double* squares() { return squares_.data(); }

  [[nodiscard]] Lines<float> chunk(Range steps) {
    if (scratch_.data() == nullptr) return view_.in_place<float>(steps.begin);
    const Lines<float> lines = view_.copy(steps, scratch_.data());
    float* values = scratch_.data();
    if (absolute_) {
      for (std::int64_t i = 0; i < lines.count * steps.size(); ++i) values[i] = std::abs(values[i]);
    } else {
      vectorized([&] { note_smallest(lines, steps.size()); });
    }
    return lines;
  }

  [[nodiscard]] std::vector<double> norms() const {
    std::vector<double> result = squares_;
    for (double& value : result) value = std::sqrt(value);
    return result;
  }

  // Each line's norm, in units of a power of two that divides all of its elements.
  [[nodiscard]] std::vector<double> norms_in_quanta() const {
    std::vector<double> result = norms();
    const double last_place = std::ldexp(1.0, -precision(view_.dtype()));
    for (std::size_t i = 0; i < result.size(); ++i) {
      // A float's last place is worth more than this, so the result errs on the large side.
      if (result[i] > 0) result[i] /= last_place * std::bit_cast<float>(smallest_[i] + 1);
    }
    return result;
  }

 private:
  // Orders magnitudes as integers, with zero last.
  static std::uint32_t rank_of(float x) { return (bits_of(x) & 0x7fffffffU) - 1; }

  void note_smallest(Lines<float> lines, std::int64_t depth) {
    std::uint32_t* smallest = smallest_.data();
    if (lines.step == 1) {
      for (std::int64_t i = 0; i < lines.count; ++i) {
        std::uint32_t least = smallest[i];
        for (std::int64_t k = 0; k < depth; ++k)
          least = std::min(least, rank_of(lines.data[i * depth + k]));
        smallest[i] = least;
      }
      return;
    }
    for (std::int64_t k = 0; k < depth; ++k) {
      for (std::int64_t i = 0; i < lines.count; ++i) {
        smallest[i] = std::min(smallest[i], rank_of(lines.data[k * lines.count + i]));
      }
    }
  }

  const MatrixView& view_;
  bool absolute_;
  Scratch<float> scratch_;
  std::vector<double> squares_;
  std::vector<std::uint32_t> smallest_;
};

void multiply(Side& a, Side& b, std::int64_t depth, std::int64_t chunk_depth, double* product) {
  const GemmKernel& kernel = gemm_kernels().front();
  for (std::int64_t first = 0; first < depth; first += chunk_depth) {
    const Range steps{first, std::min(first + chunk_depth, depth)};
    kernel.run({.a = a.chunk(steps),
                .b = b.chunk(steps),
                .depth = steps.size(),
                .product = product,
                .overwrite = first == 0,
                .a_squares = a.squares(),
                .b_squares = b.squares()});
  }
}

void bound_by_norms(const Side& a, const Side& b, double relative_error, double* bounds) {
  const std::vector<double> rows = a.norms();
  const std::vector<double> columns = b.norms();
  // Sums of 16-bit products often land exactly between two floats, which no bound above zero can
  // decide. But if all addends are multiples of q, with magnitudes that total under 2^53·q, then
  // every partial sum fits f64 and the estimate is exact.
  const bool may_be_exact = a.is_narrow() && b.is_narrow();
  const auto row_quanta = may_be_exact ? a.norms_in_quanta() : std::vector<double>{};
  const auto column_quanta = may_be_exact ? b.norms_in_quanta() : std::vector<double>{};
  const Range all{0, std::ssize(columns)};
  for (std::size_t i = 0; i < rows.size(); ++i, bounds += all.size()) {
    const double scale = relative_error * rows[i];
    const double* norm = columns.data();
    if (may_be_exact) {
      const double limit = 0x1p52 / row_quanta[i];
      const double* quanta = column_quanta.data();
      for_each_index(
          all, [=](std::int64_t j) { bounds[j] = (quanta[j] < limit ? 0 : scale) * norm[j]; });
    } else {
      for_each_index(all, [=](std::int64_t j) { bounds[j] = scale * norm[j]; });
    }
  }
}

// Whether a sample has more than one in a hundred estimates of 0 that their bounds cannot prove.
// Those would take longer to settle than a second product does.
bool has_open_zeros(std::int64_t size, const double* values, const double* bounds) {
  constexpr std::int64_t spacing = 61;
  std::int64_t found = 0;
  for (std::int64_t i = spacing / 2; i < size; i += spacing)
    found += values[i] == 0 && bounds[i] > 0 ? 1 : 0;
  return 100 * spacing * found > size;
}

}  // namespace

void estimate_matmul(const MatrixView& a, const MatrixView& b, std::int64_t depth, double* values,
                     double* bounds) {
  const std::int64_t size = a.count() * b.count();
  if (a.dtype() == DType::f64) {
    eigen_gemm(a.in_place<double>(0), b.in_place<double>(0), depth, values);
    std::fill_n(bounds, size, 0.0);
    return;
  }

  // A single row of f32 is not packed, and reads memory faster in long chunks.
  const bool streams = a.count() == 1 && b.is_plain();
  const std::int64_t chunks = ceil_div(depth, streams ? 8 * gemm_depth : gemm_depth);
  const std::int64_t chunk_depth = ceil_div(ceil_div(depth, chunks), 4) * 4;
  // No addend passes through more additions than this: those of its chunk, then one a chunk.
  const double relative_error = static_cast<double>(chunk_depth + chunks) * unit_roundoff;
  Side rows(a, chunk_depth, /*absolute=*/false);
  Side columns(b, chunk_depth, /*absolute=*/false);
  multiply(rows, columns, depth, chunk_depth, values);
  if (bounds == nullptr) return;
  bound_by_norms(rows, columns, relative_error, bounds);
  if (!has_open_zeros(size, values, bounds)) return;

  // The product of |a| and |b| proves the zeros that sparse operands, masks and padding make.
  const Scratch<double> magnitudes(size);
  Side absolute_rows(a, chunk_depth, /*absolute=*/true);
  Side absolute_columns(b, chunk_depth, /*absolute=*/true);
  multiply(absolute_rows, absolute_columns, depth, chunk_depth, magnitudes.data());
  for (std::int64_t i = 0; i < size; ++i)
    bounds[i] = std::min(bounds[i], magnitudes.data()[i] * relative_error);
}

}  // namespace goldshard
