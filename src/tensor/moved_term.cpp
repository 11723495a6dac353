// The term behind the views of a sum and scatter-add: another term's elements, in other places.

#include <algorithm>
#include <mutex>

#include <goldshard/core/threads.hpp>

#include "core/parallel_for.hpp"
#include "tensor/scratch.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

class MovedTerm final : public Term {
 public:
  MovedTerm(TermPtr source, std::int64_t run, const std::vector<std::int64_t>& targets,
            std::int64_t columns)
      : Term({.columns = columns, .cost = 16, .is_f64 = source->traits().is_f64}),
        source_(std::move(source)),
        run_(run),
        source_size_(run * std::ssize(targets)) {
    for (std::int64_t i = 0; i < std::ssize(targets); ++i) {
      if (targets[i] >= 0) moves_.push_back({.to = targets[i] * run, .from = i * run});
    }
    std::stable_sort(moves_.begin(), moves_.end(), [](Move a, Move b) { return a.to < b.to; });
  }

  // A tile here can draw on any part of the source, so the whole source is estimated first.
  void prepare() const override {
    std::call_once(prepared_, [&] {
      source_->prepare();
      estimates_ = Scratch<double>(2 * source_size_);
      const std::int64_t width = source_->traits().columns;
      const auto tiles = cut_into_tiles({{0, source_size_ / width}, {0, width}},
                                        source_->traits().cost, op_threads());
      parallel_for(std::ssize(tiles), 1, [&](Range range) { estimate_source(tiles[range.begin]); });
    });
  }

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      for (const Move move : moves_into(stretch)) {
        const std::int64_t begin = std::max(move.to, stretch.begin);
        const std::int64_t end = std::min(move.to + run_, stretch.end);
        const double* values = estimates_.data() + move.from + (begin - move.to);
        into.add(offset + begin - stretch.begin, end - begin, values, values + source_size_);
      }
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      for (const Move move : moves_into({indices[i], indices[i] + 1})) {
        const std::int64_t from = move.from + (indices[i] - move.to);
        source_->add_exactly({&from, 1}, totals.subspan(i, 1));
      }
    }
  }

 private:
  struct Move {
    std::int64_t to;  // The first element of a run.
    std::int64_t from;
  };

  [[nodiscard]] std::span<const Move> moves_into(Range range) const {
    const auto first = std::partition_point(
        moves_.begin(), moves_.end(), [&](Move move) { return move.to + run_ <= range.begin; });
    return {first, std::partition_point(first, moves_.end(),
                                        [&](Move move) { return move.to < range.end; })};
  }

  void estimate_source(const Tile& tile) const {
    const Scratch<double> memory(2 * tile.size());
    Estimates part(memory.data(), tile.size());
    source_->estimate(tile, part);
    for_each_stretch(tile, source_->traits().columns, [&](Range stretch, std::int64_t offset) {
      double* values = estimates_.data() + stretch.begin;
      std::copy_n(part.values() + offset, stretch.size(), values);
      std::copy_n(part.bounds() + offset, stretch.size(), values + source_size_);
    });
  }

  TermPtr source_;
  std::int64_t run_;
  std::int64_t source_size_;
  std::vector<Move> moves_;  // Sorted by target.
  mutable std::once_flag prepared_;
  mutable Scratch<double> estimates_;  // The source's values, then its bounds.
};

}  // namespace

TermPtr moved_term(TermPtr source, std::int64_t run, const std::vector<std::int64_t>& targets,
                   std::int64_t columns) {
  return std::make_shared<MovedTerm>(std::move(source), run, targets, columns);
}

}  // namespace goldshard
