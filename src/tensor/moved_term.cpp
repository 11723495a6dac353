// The term behind the views of a sum and scatter-add: another term's elements, in other places.

#include <algorithm>
#include <mutex>
#include <numeric>

#include <goldshard/core/threads.hpp>

#include "core/parallel_for.hpp"
#include "tensor/scratch.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

// A tile of a view can draw on any part of its source. So all of that is estimated first, and once
// for all the views of it.
class Source {
 public:
  Source(TermPtr term, std::int64_t size) : term_(std::move(term)), size_(size) {}

  void prepare() {
    std::call_once(prepared_, [&] {
      term_->prepare();
      estimates_ = Scratch<double>(2 * size_);
      const std::int64_t width = term_->traits().columns;
      const auto tiles =
          cut_into_tiles({{0, size_ / width}, {0, width}}, term_->traits().cost, op_threads());
      parallel_for(std::ssize(tiles), 1, [&](Range range) { estimate(tiles[range.begin]); });
    });
  }

  [[nodiscard]] const Term& term() const { return *term_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] double* values() const { return estimates_.data(); }
  [[nodiscard]] double* bounds() const { return estimates_.data() + size_; }

 private:
  void estimate(const Tile& tile) const {
    const Scratch<double> memory(2 * tile.size());
    Estimates part(memory.data(), tile.size());
    term_->estimate(tile, part);
    for_each_stretch(tile, term_->traits().columns, [&](Range stretch, std::int64_t offset) {
      std::copy_n(part.values() + offset, stretch.size(), values() + stretch.begin);
      std::copy_n(part.bounds() + offset, stretch.size(), bounds() + stretch.begin);
    });
  }

  TermPtr term_;
  std::int64_t size_;
  std::once_flag prepared_;
  Scratch<double> estimates_;
};

// Of a run of elements, by its first one.
struct Move {
  std::int64_t to;
  std::int64_t from;
};

class MovedTerm final : public Term {
 public:
  MovedTerm(std::shared_ptr<Source> source, std::int64_t run, std::vector<Move> moves,
            std::int64_t columns)
      : Term({.columns = columns,
              .cost = 16,
              .is_f64 = source->term().traits().is_f64,
              .bytes = source->term().traits().bytes + 16 * std::ssize(moves)}),
        source_(std::move(source)),
        run_(run),
        moves_(std::move(moves)) {
    std::stable_sort(moves_.begin(), moves_.end(), [](Move a, Move b) { return a.to < b.to; });
  }

  // A view of a view is one view of the source, so that chains of them cost no depth or memory.
  [[nodiscard]] TermPtr moved(std::int64_t run, const std::vector<std::int64_t>& targets,
                              std::int64_t columns) const {
    const std::int64_t piece = std::gcd(run_, run);
    std::vector<Move> moves;
    for (const Move move : moves_) {
      for (std::int64_t offset = 0; offset < run_; offset += piece) {
        const std::int64_t between = move.to + offset;
        const std::int64_t target = targets[between / run];
        if (target >= 0) moves.push_back({target * run + between % run, move.from + offset});
      }
    }
    if (moves.empty()) return nullptr;
    return std::make_shared<MovedTerm>(source_, piece, std::move(moves), columns);
  }

  [[nodiscard]] bool is_view() const override { return true; }
  void prepare() const override { source_->prepare(); }

  [[nodiscard]] Terms pieces() const override {
    Terms all = source_->term().pieces();
    for (TermPtr& piece : all)
      piece = std::make_shared<MovedTerm>(std::make_shared<Source>(piece, source_->size()), run_,
                                          moves_, traits().columns);
    return all;
  }

  void estimate(const Tile& tile, Estimates& into) const override {
    for_each_stretch(tile, traits().columns, [&](Range stretch, std::int64_t offset) {
      for (const Move move : moves_into(stretch)) {
        const std::int64_t begin = std::max(move.to, stretch.begin);
        const std::int64_t end = std::min(move.to + run_, stretch.end);
        const std::int64_t from = move.from + (begin - move.to);
        into.add(offset + begin - stretch.begin, end - begin, source_->values() + from,
                 source_->bounds() + from);
      }
    });
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      for (const Move move : moves_into({indices[i], indices[i] + 1})) {
        const std::int64_t from = move.from + (indices[i] - move.to);
        source_->term().add_exactly({&from, 1}, totals.subspan(i, 1));
      }
    }
  }

 private:
  [[nodiscard]] std::span<const Move> moves_into(Range range) const {
    const auto first = std::partition_point(
        moves_.begin(), moves_.end(), [&](Move move) { return move.to + run_ <= range.begin; });
    return {first, std::partition_point(first, moves_.end(),
                                        [&](Move move) { return move.to < range.end; })};
  }

  std::shared_ptr<Source> source_;
  std::int64_t run_;
  std::vector<Move> moves_;  // Sorted by target.
};

}  // namespace

TermPtr moved_term(const TermPtr& source, std::int64_t run,
                   const std::vector<std::int64_t>& targets, std::int64_t columns) {
  if (const TermPtr view = source->as_moved()) return moved_term(view, run, targets, columns);
  if (const auto* view = dynamic_cast<const MovedTerm*>(source.get()))
    return view->moved(run, targets, columns);
  const std::int64_t size = run * std::ssize(targets);
  const MovedTerm in_place(std::make_shared<Source>(source, size), size, {{0, 0}}, columns);
  return in_place.moved(run, targets, columns);
}

}  // namespace goldshard
