// The term that stands in for many: each element's exact total, as a few f64s that add up to it.

#include <array>
#include <cmath>
#include <map>
#include <mutex>

#include "core/parallel_for.hpp"
#include "tensor/rounder.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

class FoldedTerm final : public Term {
 public:
  FoldedTerm(Terms terms, std::int64_t size, std::int64_t columns, bool is_f64)
      : Term({.columns = columns, .cost = 48, .is_f64 = is_f64, .bytes = 24 * size}) {
    for (std::vector<double>& plane : planes_) plane.resize(size);
    const RoundOptions options;
    const Rounder rounder(std::move(terms), columns, {}, is_f64 ? DType::f64 : DType::f32, options);
    const auto tiles = cut_into_tiles({{0, size / columns}, {0, columns}}, 0, 1);
    parallel_for(std::ssize(tiles), 1, [&](Range range) { fold(rounder, tiles[range.begin]); });
  }

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      for (const auto& plane : planes_) into.add(offset, stretch.size(), &plane[stretch.begin]);
      const auto end = rest_.lower_bound(stretch.end);
      for (auto part = rest_.lower_bound(stretch.begin); part != end; ++part)
        into.add(offset + part->first - stretch.begin, 1, &part->second);
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      for (const auto& plane : planes_) totals[i].add(plane[indices[i]]);
      for (auto [part, end] = rest_.equal_range(indices[i]); part != end; ++part)
        totals[i].add(part->second);
    }
  }

 private:
  void fold(const Rounder& rounder, const Tile& tile) {
    std::vector<double> estimates(2 * tile.size());
    rounder.estimate(tile, estimates.data());
    // An estimate with a bound of 0 is the total already, and so is an infinity or a NaN.
    std::vector<std::int64_t> inexact;
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      for (std::int64_t index = stretch.begin; index < stretch.end; ++index, ++offset) {
        planes_[0][index] = estimates[offset];
        if (!traits().is_f64 && std::isfinite(estimates[offset]) &&
            estimates[tile.size() + offset] != 0)
          inexact.push_back(index);
      }
    });
    std::vector<Accumulator> totals(inexact.size());
    rounder.add_exactly(inexact, totals);
    for (std::size_t i = 0; i < inexact.size(); ++i) store(inexact[i], totals[i]);
  }

  // Takes 53 bits at a time off the top of `total`.
  void store(std::int64_t index, Accumulator& total) {
    for (auto& plane : planes_) total.add(-(plane[index] = total.to_odd_double()));
    while (const double part = total.to_odd_double()) {
      const std::lock_guard lock(mutex_);
      rest_.emplace(index, part);
      total.add(-part);
    }
  }

  std::array<std::vector<double>, 3> planes_;
  std::multimap<std::int64_t, double> rest_;  // Of the rare totals that three f64s cannot hold.
  std::mutex mutex_;
};

}  // namespace

TermPtr folded_term(Terms terms, const Shape& shape) {
  bool is_f64 = false;
  for (const TermPtr& term : terms) is_f64 = is_f64 || term->traits().is_f64;
  return std::make_shared<FoldedTerm>(std::move(terms), numel(shape), columns_of(shape), is_f64);
}

}  // namespace goldshard
