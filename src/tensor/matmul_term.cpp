// The term behind matrix products.

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/vectorized.hpp"
#include "tensor/blocks.hpp"
#include "tensor/matmul_estimate.hpp"
#include "tensor/reader.hpp"
#include "tensor/scratch.hpp"
#include "tensor/strided.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

thread_local std::int64_t flops_so_far = 0;

// Tensors that add up to `x`, largest first. In each, a line holds multiples of one power of two,
// below 2^digits times that.
std::vector<Tensor> in_slices(const Tensor& x, int digits) {
  const Tensor left = clone(cast(x, DType::f32));
  const std::int64_t depth = x.size(-1);
  std::vector<Tensor> slices;
  for (std::atomic<bool> has_more = true; has_more.exchange(false);) {
    const Fresh<float> cut = allocate<float>(x.shape());
    parallel_for(x.numel() / depth, ceil_div(elementwise_grain, depth), [&](Range lines) {
      std::uint32_t rest = 0;
      for (std::int64_t first = lines.begin * depth; first < lines.end * depth; first += depth) {
        float* line = const_cast<float*>(data_of<float>(left)) + first;
        std::uint32_t top = 1;  // Magnitudes have the order of their bits.
        for (std::int64_t k = 0; k < depth; ++k)
          top = std::max(top, bits_of(line[k]) & 0x7fffffffU);
        const double unit = std::ldexp(1.0, std::ilogb(std::bit_cast<float>(top)) + 1 - digits);
        const double per_unit = 1 / unit;
        for (std::int64_t k = 0; k < depth; ++k) {
          const auto high = static_cast<float>(static_cast<int>(line[k] * per_unit) * unit);
          cut.data[first + k] = high;
          line[k] -= high;
          rest |= bits_of(line[k]) << 1;
        }
      }
      if (rest != 0) has_more = true;
    });
    slices.push_back(cut.tensor);
  }
  return slices;
}

class MatmulTerm final : public Term {
 public:
  // a [batch..., M, K] and b [batch..., N, K]: each element is the dot product of two lines.
  MatmulTerm(Tensor a, Tensor b, bool is_piece = false)
      : Term({.columns = b.size(-2),
              .cost = a.size(-1) + 16,
              .is_f64 = a.dtype() == DType::f64,
              .bytes = a.byte_count() + b.byte_count()}),
        a_(std::move(a)),
        b_(std::move(b)),
        rows_(a_.size(-2)),
        depth_(a_.size(-1)),
        is_piece_(is_piece) {}

  void prepare() const override {
    flops_so_far += is_piece_ ? 0 : 2 * a_.numel() * traits().columns;
  }

  // Operands of so few digits that f64 adds their products without rounding (Ozaki et al. 2012).
  [[nodiscard]] Terms pieces() const override {
    if (traits().is_f64 || !all(is_finite(a_)) || !all(is_finite(b_))) return {};
    const int digits = std::min(
        (53 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(depth_)))) / 2, 23);
    prepare();
    Terms products;
    const std::vector<Tensor> of_b = in_slices(b_, digits);
    for (const Tensor& left : in_slices(a_, digits)) {
      for (const Tensor& right : of_b)
        products.push_back(std::make_shared<MatmulTerm>(left, right, true));
    }
    return products;
  }

  void estimate(const Tile& tile, Estimates& into) const override {
    if (double* memory = into.claim_if_blank()) return overwrite(tile, memory);
    const Scratch<double> memory(2 * tile.size());
    overwrite(tile, memory.data());
    into.add(0, tile.size(), memory.data(), memory.data() + tile.size());
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    // Going column by column, each column of b is gathered only once.
    const std::int64_t columns = traits().columns;
    std::vector<std::pair<std::int64_t, std::size_t>> by_column;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      by_column.emplace_back(indices[i] / columns / rows_ * columns + indices[i] % columns, i);
    }
    std::sort(by_column.begin(), by_column.end());

    // And going chunk by chunk, a column finds in cache what its neighbour has read.
    Chunk<float> column;
    for_each_chunk({0, depth_}, [&](Range steps) {
      std::int64_t gathered = -1;
      for (const auto& [wanted, i] : by_column) {
        if (wanted != gathered) (void)line(b_, wanted).copy(steps, column.data());
        gathered = wanted;
        add_dot_product(line(a_, indices[i] / columns), steps, column.data(), totals[i]);
      }
    });
  }

  [[nodiscard]] TermPtr transposed(std::int64_t rows) const override {
    return rows == rows_ ? std::make_shared<MatmulTerm>(b_, a_) : nullptr;
  }

 private:
  // Line number `index`, counted through all the matrices of `x`.
  static MatrixView line(const Tensor& x, std::int64_t index) {
    const std::int64_t row = index % x.size(-2);
    return {x, index / x.size(-2), {row, row + 1}};
  }

  static void add_dot_product(const MatrixView& row, Range steps, const float* column,
                              Accumulator& total) {
    Chunk<float> scratch;
    Chunk<double> addends;
    const float* factors = row.is_plain() ? row.in_place<float>(steps.begin).data
                                          : row.copy(steps, scratch.data()).data;
    for_each_index({0, steps.size()}, [=, to = addends.data()](std::int64_t k) {
      to[k] = double{factors[k]} * column[k];
    });
    total.add_all(std::span(addends).first(steps.size()));
  }

  void overwrite(const Tile& tile, double* memory) const {
    for (std::int64_t row = tile.rows.begin; row < tile.rows.end;) {
      const std::int64_t batch = row / rows_;
      const std::int64_t end = std::min((batch + 1) * rows_, tile.rows.end);
      double* values = memory + (row - tile.rows.begin) * tile.columns.size();
      estimate_matmul({a_, batch, {row - batch * rows_, end - batch * rows_}},
                      {b_, batch, tile.columns}, depth_, values,
                      is_piece_ ? nullptr : values + tile.size());
      row = end;
    }
    if (is_piece_) std::fill_n(memory + tile.size(), tile.size(), 0.0);
  }

  Tensor a_;
  Tensor b_;
  std::int64_t rows_;
  std::int64_t depth_;
  bool is_piece_;
};

}  // namespace

TermPtr matmul_term(Tensor a, Tensor b) {
  if (a.dtype() == DType::f64 || b.dtype() == DType::f64) {
    a = cast(a, DType::f64);
    b = cast(b, DType::f64);
  }
  return std::make_shared<MatmulTerm>(std::move(a), transpose(b));
}

CountedAs::CountedAs(std::int64_t flops) : total_(flops_so_far + flops) {}

CountedAs::~CountedAs() {
  flops_so_far = total_;
}

std::int64_t matmul_flops() {
  return flops_so_far;
}

}  // namespace goldshard
