// A matmul in which some addends are absent. It is also the plainest example of a term.

#include <goldshard/tensor/views.hpp>

#include "tensor/term.hpp"

namespace goldshard {
namespace {

class MaskedMatmulTerm final : public Term {
 public:
  MaskedMatmulTerm(const Tensor& a, const Tensor& b, const Tensor& present)
      : Term({.columns = b.size(-1),
              .cost = 16 * a.size(-1),
              .is_f64 = a.dtype() == DType::f64 || b.dtype() == DType::f64,
              .bytes = 8 * (a.numel() + b.numel())}),
        rows_(a.size(-2)),
        depth_(a.size(-1)),
        a_(a.to_vector()),
        b_(transpose(b).to_vector()),
        present_(broadcast_to(present, a.shape()).to_vector<std::uint8_t>()) {}

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      for (std::int64_t index = stretch.begin; index < stretch.end; ++index, ++offset) {
        for_each_addend(index, [&](double addend) { into.add(offset, 1, &addend); });
      }
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      for_each_addend(indices[i], [&](double addend) { totals[i].add(addend); });
    }
  }

 private:
  template <class Visit>
  void for_each_addend(std::int64_t index, Visit visit) const {
    const std::int64_t row = index / traits().columns;
    const std::int64_t column = row / rows_ * traits().columns + index % traits().columns;
    for (std::int64_t k = 0; k < depth_; ++k) {
      if (present_[row * depth_ + k] != 0) visit(a_[row * depth_ + k] * b_[column * depth_ + k]);
    }
  }

  std::int64_t rows_;
  std::int64_t depth_;
  std::vector<double> a_;              // [batch, M, K]
  std::vector<double> b_;              // [batch, N, K]
  std::vector<std::uint8_t> present_;  // [batch, M, K]
};

}  // namespace

TermPtr masked_matmul_term(const Tensor& a, const Tensor& b, const Tensor& present) {
  return std::make_shared<MaskedMatmulTerm>(a, b, present);
}

}  // namespace goldshard
