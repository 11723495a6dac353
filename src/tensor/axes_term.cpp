// The term behind plain tensors, elementwise products, and their sums over axes.

#include <algorithm>
#include <array>

#include "core/indexing.hpp"
#include "core/lanes.hpp"
#include "core/parallel_for.hpp"
#include "core/vectorized.hpp"
#include "tensor/reader.hpp"
#include "tensor/strided.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

Tensor permuted(const Tensor& x, const std::vector<int>& order) {
  const Strided& from = Strided::of(x);
  Strided view{from.data, from.dtype, {}, {}};
  for (const int axis : order) {
    view.shape.push_back(from.shape[axis]);
    view.strides.push_back(from.strides[axis]);
  }
  return std::move(view).into_tensor();
}

// The factors are read either as [element, addend] or as [addend, element], whichever follows
// their last axis.
class AxesTerm final : public Term {
 public:
  struct Layout {
    std::int64_t elements;
    std::int64_t addends;
    bool addends_last;
  };

  AxesTerm(Traits traits, std::vector<Reader> factors, Layout layout)
      : Term(traits), factors_(std::move(factors)), layout_(layout) {}

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range elements, std::int64_t offset) {
      if (layout_.addends_last) {
        for (auto i = elements.begin; i < elements.end; ++i) estimate_one(i, offset++, into);
        return;
      }
      Chunk<double> scratch;
      for_each_chunk(elements, [&](Range chunk) {
        for (std::int64_t k = 0; k < layout_.addends; ++k) {
          const std::int64_t base = k * layout_.elements;
          read({base + chunk.begin, base + chunk.end}, scratch);
          into.add(offset + chunk.begin - elements.begin, chunk.size(), scratch.data());
        }
      });
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    Chunk<double> scratch;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (layout_.addends_last) {
        for_each_chunk(addends_of(indices[i]), [&](Range chunk) {
          read(chunk, scratch);
          totals[i].add_all(std::span(scratch).first(chunk.size()));
        });
        continue;
      }
      for (std::int64_t k = 0; k < layout_.addends; ++k) {
        const std::int64_t position = k * layout_.elements + indices[i];
        read({position, position + 1}, scratch);
        totals[i].add(scratch[0]);
      }
    }
  }

 private:
  [[nodiscard]] Range addends_of(std::int64_t element) const {
    return {element * layout_.addends, (element + 1) * layout_.addends};
  }

  // The product of two f32s is exact in f64.
  void read(Range range, Chunk<double>& addends) const {
    const double* first = factors_[0].read(range, addends);
    if (first != addends.data()) std::copy_n(first, range.size(), addends.data());
    if (factors_.size() == 1) return;
    Chunk<double> scratch;
    const double* second = factors_[1].read(range, scratch);
    for_each_index({0, range.size()},
                   [=, to = addends.data()](std::int64_t i) { to[i] *= second[i]; });
  }

  void estimate_range(Range addends, std::int64_t offset, Estimates& into) const {
    Chunk<double> scratch;
    for_each_chunk(addends, [&](Range chunk) {
      read(chunk, scratch);
      RoughSum part;
      vectorized([&] { part = rough_sum(scratch.data(), chunk.size()); });
      const std::int64_t depth = chunk.size() / 8 + 10;
      const double bound = static_cast<double>(depth) * unit_roundoff * part.magnitude;
      into.add(offset, 1, &part.total, &bound);
    });
  }

  void estimate_one(std::int64_t element, std::int64_t offset, Estimates& into) const {
    constexpr std::int64_t grain = 4 * elementwise_grain;
    const Range all = addends_of(element);
    if (all.size() <= grain) return estimate_range(all, offset, into);

    // One long sum, such as a gradient's norm, is shared among the threads.
    std::vector<std::array<double, 2>> parts(ceil_div(all.size(), grain));
    parallel_for(all.size(), grain, [&](Range range) {
      Estimates part(parts[range.begin / grain].data(), 1);
      estimate_range({all.begin + range.begin, all.begin + range.end}, 0, part);
    });
    for (const auto& [value, bound] : parts) into.add(offset, 1, &value, &bound);
  }

  std::vector<Reader> factors_;
  Layout layout_;
};

}  // namespace

TermPtr axes_term(const std::vector<Tensor>& factors, const std::vector<int>& axes) {
  const Shape& shape = factors[0].shape();
  std::vector<int> order;
  Shape kept;
  std::int64_t addends = 1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (std::binary_search(axes.begin(), axes.end(), axis)) {
      addends *= shape[axis];
    } else {
      order.push_back(axis);
      kept.push_back(shape[axis]);
    }
  }
  const bool addends_last = addends > 1 && axes.back() + 1 == std::ssize(shape);
  order.insert(addends_last ? order.end() : order.begin(), axes.begin(), axes.end());

  // Reading and widening an addend takes as long as about 16 multiply-adds in a matmul.
  Term::Traits traits{
      .columns = columns_of(kept), .cost = 16 * addends, .is_f64 = false, .bytes = 0};
  std::vector<Reader> readers;
  for (const Tensor& factor : factors) {
    traits.is_f64 = traits.is_f64 || factor.dtype() == DType::f64;
    traits.bytes += factor.byte_count();
    readers.emplace_back(axes.empty() ? factor : permuted(factor, order));
  }
  return std::make_shared<AxesTerm>(traits, std::move(readers),
                                    AxesTerm::Layout{numel(kept), addends, addends_last});
}

}  // namespace goldshard
