#include "tensor/blocks.hpp"

#include <map>

#include "tensor/reader.hpp"
#include "tensor/sum_parts.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

class RecomputedTerm final : public Term {
 public:
  RecomputedTerm(const Shape& shape, Scratch<double> estimates, std::int64_t run,
                 std::function<Sum(std::int64_t)> again)
      : Term({.columns = columns_of(shape),
              .cost = 16,
              .is_f64 = false,
              .bytes = 16 * numel(shape)}),
        size_(numel(shape)),
        estimates_(std::move(estimates)),
        run_(run),
        again_(std::move(again)) {}

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      const double* values = estimates_.data() + stretch.begin;
      into.add(offset, stretch.size(), values, values + size_);
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const std::int64_t within = indices[i] % run_;
      for (const TermPtr& term : terms_of_run(indices[i] / run_))
        term->add_exactly({&within, 1}, totals.subspan(i, 1));
    }
  }

 private:
  // Where sums cancel, neighbours are undecided together, so the last few runs are kept.
  [[nodiscard]] Terms terms_of_run(std::int64_t index) const {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = recent_.find(index); found != recent_.end()) return found->second;
    }
    const CountedAs nothing(0);
    const Terms terms = SumParts::terms(again_(index));
    const std::lock_guard lock(mutex_);
    if (recent_.size() == 32) recent_.clear();
    return recent_[index] = terms;
  }

  std::int64_t size_;
  Scratch<double> estimates_;
  std::int64_t run_;
  std::function<Sum(std::int64_t)> again_;
  mutable std::map<std::int64_t, Terms> recent_;
  mutable std::mutex mutex_;
};

}  // namespace

void TensorInBlocks::put(std::int64_t first, const Tensor& block) const {
  const DType dtype = all_.tensor.dtype();
  Reader(cast(block, dtype)).copy({0, block.numel()}, all_.data + first * size_of(dtype));
}

SumInBlocks::SumInBlocks(Shape shape)
    : shape_(std::move(shape)),
      memory_(2 * numel(shape_)),
      estimates_(memory_.data(), numel(shape_)) {
  (void)estimates_.values();
}

void SumInBlocks::add(std::int64_t first, const Sum& block) {
  for (const TermPtr& term : SumParts::terms(block)) {
    term->prepare();
    const std::int64_t width = term->traits().columns;
    for (const Tile& tile : cut_into_tiles({{0, numel(block.shape()) / width}, {0, width}}, 0, 1)) {
      const Scratch<double> memory(2 * tile.size());
      Estimates part(memory.data(), tile.size());
      term->estimate(tile, part);
      const std::lock_guard lock(mutex_);
      for_each_stretch(tile, width, [&](Range stretch, std::int64_t offset) {
        estimates_.add(first + stretch.begin, stretch.size(), part.values() + offset,
                       part.bounds() + offset);
      });
    }
  }
}

Sum SumInBlocks::finish(std::int64_t run, std::function<Sum(std::int64_t)> again) const {
  return SumParts::of(shape_,
                      std::make_shared<RecomputedTerm>(shape_, memory_, run, std::move(again)));
}

}  // namespace goldshard
