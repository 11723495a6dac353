// Each total is a high and a low f64. Whatever an addition to both loses is kept aside.

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>

#include <goldshard/core/threads.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/ieee_mode.hpp"
#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "tensor/fold.hpp"
#include "tensor/rounder.hpp"
#include "tensor/scratch.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

struct Aside {
  std::int64_t index;
  double value;
};

class FoldedTerm final : public Term {
 public:
  // The planes are contiguous, and what is aside is sorted.
  FoldedTerm(std::vector<Tensor> planes, const std::vector<Aside>& aside, std::int64_t columns,
             bool is_f64)
      : Term({.columns = columns, .cost = 48, .is_f64 = is_f64, .bytes = 0}),
        planes_(std::move(planes)),
        memory_(std::ssize(aside)),
        aside_(memory_.data(), std::copy(aside.begin(), aside.end(), memory_.data())) {}

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      for (const Tensor& plane : planes_)
        into.add(offset, stretch.size(), data_of<double>(plane) + stretch.begin);
      for (const Aside& part : aside_in(stretch))
        into.add(offset + part.index - stretch.begin, 1, &part.value);
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      for (const Tensor& plane : planes_) totals[i].add(data_of<double>(plane)[indices[i]]);
      for (const Aside& part : aside_in({indices[i], indices[i] + 1})) totals[i].add(part.value);
    }
  }

  [[nodiscard]] Terms pieces() const override {
    Terms all;
    const auto add = [&](const std::vector<Tensor>& planes, const std::vector<Aside>& aside) {
      all.push_back(std::make_shared<FoldedTerm>(planes, aside, traits().columns, traits().is_f64));
    };
    for (const Tensor& plane : planes_) add({plane}, {});
    add({}, {aside_.begin(), aside_.end()});
    return all;
  }

 private:
  [[nodiscard]] std::span<const Aside> aside_in(Range range) const {
    const auto from = [&](std::int64_t index) {
      return std::partition_point(aside_.begin(), aside_.end(),
                                  [=](const Aside& part) { return part.index < index; });
    };
    return {from(range.begin), from(range.end)};
  }

  std::vector<Tensor> planes_;
  Scratch<Aside> memory_;
  std::span<const Aside> aside_;
};

class Totals {
 public:
  Totals(Terms terms, const Shape& shape)
      : columns_(columns_of(shape)),
        high_(zeroed(shape)),
        low_(zeroed(shape)),
        tiles_(
            cut_into_tiles({{0, numel(shape) / columns_}, {0, columns_}}, 1 << 6, op_threads())) {
    const IeeeMode mode;
    for (const TermPtr& term : terms) is_f64_ = is_f64_ || term->traits().is_f64;
    // Each is let go once it has been added.
    for (TermPtr& slot : terms) {
      const TermPtr term = std::move(slot);
      Terms pieces = term->pieces();
      if (pieces.empty()) pieces = {term};
      for (TermPtr& piece : pieces) add(*std::exchange(piece, nullptr));
      if (aside_.size() > 2 * tidy_size_ + high_.tensor.numel() / 8) tidy();
    }
    tidy();
  }

  [[nodiscard]] TermPtr term() const {
    return std::make_shared<FoldedTerm>(std::vector{high_.tensor, low_.tensor}, aside_, columns_,
                                        is_f64_);
  }

  [[nodiscard]] Tensor planes() const {
    if (is_f64_) return unsqueeze(high_.tensor, 0);
    std::vector<Tensor> all{high_.tensor, low_.tensor};
    std::vector<double*> more;
    for (std::size_t i = 0, depth = 0; i < aside_.size(); ++i) {
      depth = i > 0 && aside_[i - 1].index == aside_[i].index ? depth + 1 : 0;
      if (depth == more.size()) {
        const Fresh<double> plane = zeroed(high_.tensor.shape());
        all.push_back(plane.tensor);
        more.push_back(plane.data);
      }
      more[depth][aside_[i].index] = aside_[i].value;
    }
    return stack(all);
  }

 private:
  static Fresh<double> zeroed(const Shape& shape) {
    Fresh<double> plane = allocate<double>(shape);
    std::fill_n(plane.data, numel(shape), 0.0);
    return plane;
  }

  // Returns what both planes have lost. An infinity or a NaN stays in the high one.
  [[nodiscard]] double deposit(std::int64_t index, double value) const {
    const double lost = add_and_lose(high_.data[index], value);
    return add_and_lose(low_.data[index], std::abs(lost) < HUGE_VAL && !is_f64_ ? lost : 0);
  }

  // Takes 53 bits at a time off the top of `total`.
  void deposit(std::int64_t index, Accumulator& total, std::vector<Aside>& aside) const {
    while (const double part = total.to_odd_double()) {
      if (const double lost = deposit(index, part)) aside.push_back({index, lost});
      total.add(-part);
    }
  }

  void add(const Term& term) {
    term.prepare();
    parallel_for(std::ssize(tiles_), 1, [&](Range range) {
      const std::vector<Aside> aside = add(term, tiles_[range.begin]);
      const std::lock_guard lock(mutex_);
      aside_.insert(aside_.end(), aside.begin(), aside.end());
    });
  }

  [[nodiscard]] std::vector<Aside> add(const Term& term, const Tile& tile) const {
    const Scratch<double> memory(2 * tile.size());
    Estimates estimates(memory.data(), tile.size());
    term.estimate(tile, estimates);
    if (estimates.claim_if_blank() != nullptr) return {};

    std::vector<Aside> aside;
    std::vector<std::int64_t> inexact;
    for_each_stretch(tile, columns_, [&](Range stretch, std::int64_t offset) {
      const double* values = memory.data() + offset;
      const double* bounds = values + tile.size();
      for (std::int64_t i = 0; i < stretch.size(); ++i) {
        if (bounds[i] != 0 && std::isfinite(values[i]) && !is_f64_) {
          inexact.push_back(stretch.begin + i);
        } else if (const double lost = deposit(stretch.begin + i, values[i])) {
          aside.push_back({stretch.begin + i, lost});
        }
      }
    });
    for (std::size_t first = 0; first < inexact.size(); first += Rounder::batch_size) {
      std::vector<Accumulator> totals(std::min(Rounder::batch_size, inexact.size() - first));
      term.add_exactly(std::span(inexact).subspan(first, totals.size()), totals);
      for (std::size_t i = 0; i < totals.size(); ++i) deposit(inexact[first + i], totals[i], aside);
    }
    return aside;
  }

  // Sorts what is aside, and leaves only as much of it as each total needs.
  void tidy() {
    std::vector<Aside> parts = std::exchange(aside_, {});
    std::sort(parts.begin(), parts.end(), [](Aside a, Aside b) { return a.index < b.index; });
    for (auto part = parts.begin(); part != parts.end();) {
      const std::int64_t index = part->index;
      Accumulator total;
      for (; part != parts.end() && part->index == index; ++part) total.add(part->value);
      if (!std::isfinite(high_.data[index])) continue;
      total.add(std::exchange(high_.data[index], 0));
      total.add(std::exchange(low_.data[index], 0));
      deposit(index, total, aside_);
    }
    tidy_size_ = aside_.size();
  }

  std::int64_t columns_;
  Fresh<double> high_;
  Fresh<double> low_;
  std::vector<Tile> tiles_;
  bool is_f64_ = false;
  std::vector<Aside> aside_;
  std::size_t tidy_size_ = 0;
  std::mutex mutex_;
};

}  // namespace

TermPtr folded_term(Terms terms, const Shape& shape) {
  return Totals(std::move(terms), shape).term();
}

Tensor folded_planes(Terms terms, const Shape& shape) {
  return Totals(std::move(terms), shape).planes();
}

TermPtr term_of_planes(const Tensor& planes) {
  const Shape shape = without_axis(planes.shape(), 0);
  std::vector<Tensor> each;
  for (std::int64_t i = 0; i < planes.size(0); ++i)
    each.push_back(contiguous(reshape(slice(planes, 0, {i, i + 1}), shape)));
  return std::make_shared<FoldedTerm>(std::move(each), std::vector<Aside>(), columns_of(shape),
                                      false);
}

}  // namespace goldshard
