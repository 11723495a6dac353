// The term behind matrix products.

#include <algorithm>
#include <numeric>

#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "tensor/blocks.hpp"
#include "tensor/matmul_estimate.hpp"
#include "tensor/reader.hpp"
#include "tensor/scratch.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

thread_local std::int64_t flops_so_far = 0;

// The share of elements that are not zero, judged from a few. It only steers speed.
double sampled_density(const Tensor& x) {
  constexpr std::int64_t samples = 32;
  const Reader reader(x);
  const auto count = static_cast<std::uint64_t>(x.numel());
  Chunk<double> scratch;
  double found = 0;
  for (std::uint64_t i = 0; i < samples; ++i) {
    const auto index = static_cast<std::int64_t>(i * 0x9e3779b97f4a7c15 % count);
    found += *reader.read({index, index + 1}, scratch) != 0 ? 1 : 0;
  }
  return found / samples;
}

class MatmulTerm final : public Term {
 public:
  // a [batch..., M, K] and b [batch..., N, K]: each element is the dot product of two lines.
  MatmulTerm(Tensor a, Tensor b)
      : Term({.columns = b.size(-2),
              .cost = a.size(-1) + 16,
              .is_f64 = a.dtype() == DType::f64,
              .bytes = a.byte_count() + b.byte_count()}),
        a_(std::move(a)),
        b_(std::move(b)),
        rows_(a_.size(-2)),
        depth_(a_.size(-1)),
        bound_(choose_bound()) {}

  void prepare() const override { flops_so_far += 2 * a_.numel() * traits().columns; }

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

    const Scratch<float> column(depth_);
    std::int64_t gathered = -1;
    for (const auto& [wanted, i] : by_column) {
      if (wanted != gathered) (void)line(b_, wanted).copy({0, depth_}, column.data());
      gathered = wanted;
      add_dot_product(line(a_, indices[i] / columns), column.data(), totals[i]);
    }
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

  void add_dot_product(const MatrixView& row, const float* column, Accumulator& total) const {
    Chunk<float> scratch;
    Chunk<double> addends;
    for_each_chunk({0, depth_}, [&](Range steps) {
      const float* factors = row.is_plain() ? row.in_place<float>(steps.begin).data
                                            : row.copy(steps, scratch.data()).data;
      for (std::int64_t k = 0; k < steps.size(); ++k)
        addends[k] = double{factors[k]} * column[steps.begin + k];
      total.add_all(std::span(addends).first(steps.size()));
    });
  }

  // With few expected addends that are not zero, many elements have none at all.
  [[nodiscard]] MatmulBound choose_bound() const {
    if (traits().is_f64 || a_.numel() * traits().columns < 1 << 20) return MatmulBound::norms;
    const double overlap = sampled_density(a_) * sampled_density(b_);
    return overlap < 0.1 && overlap * static_cast<double>(depth_) < 8 ? MatmulBound::magnitudes
                                                                      : MatmulBound::norms;
  }

  void overwrite(const Tile& tile, double* memory) const {
    for (std::int64_t row = tile.rows.begin; row < tile.rows.end;) {
      const std::int64_t batch = row / rows_;
      const std::int64_t end = std::min((batch + 1) * rows_, tile.rows.end);
      double* values = memory + (row - tile.rows.begin) * tile.columns.size();
      estimate_matmul({a_, batch, {row - batch * rows_, end - batch * rows_}},
                      {b_, batch, tile.columns}, depth_, bound_, values, values + tile.size());
      row = end;
    }
  }

  Tensor a_;
  Tensor b_;
  std::int64_t rows_;
  std::int64_t depth_;
  MatmulBound bound_;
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
