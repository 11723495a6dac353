// The term behind padding the first axis. Unlike a view, it keeps no estimates of its source.

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "tensor/scratch.hpp"
#include "tensor/term.hpp"

namespace goldshard {
namespace {

class PlacedTerm final : public Term {
 public:
  PlacedTerm(TermPtr source, Range rows)
      : Term(source->traits()), source_(std::move(source)), rows_(rows) {}

  [[nodiscard]] bool is_view() const override { return true; }
  [[nodiscard]] TermPtr as_moved() const override {
    const std::int64_t unit = std::gcd(rows_.begin, rows_.size());
    std::vector<std::int64_t> targets(rows_.size() / unit);
    std::iota(targets.begin(), targets.end(), rows_.begin / unit);
    return moved_term(source_, unit * traits().columns, targets, traits().columns);
  }

  void prepare() const override { source_->prepare(); }

  void estimate(const Tile& tile, Estimates& into) const override {
    const std::int64_t first = std::max(tile.rows.begin, rows_.begin);
    const Tile own{{first - rows_.begin, std::min(tile.rows.end, rows_.end) - rows_.begin},
                   tile.columns};
    if (own.rows.size() <= 0) return;
    const Scratch<double> memory(2 * own.size());
    Estimates part(memory.data(), own.size());
    source_->estimate(own, part);
    into.add((first - tile.rows.begin) * tile.columns.size(), own.size(), part.values(),
             part.bounds());
  }

  void add_exactly(std::span<const std::int64_t> indices,
                   std::span<Accumulator> totals) const override {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const std::int64_t own = indices[i] - rows_.begin * traits().columns;
      if (rows_.contains(indices[i] / traits().columns))
        source_->add_exactly({&own, 1}, totals.subspan(i, 1));
    }
  }

  [[nodiscard]] Terms pieces() const override {
    Terms all = source_->pieces();
    for (TermPtr& piece : all) piece = placed_term(piece, rows_);
    return all;
  }

 private:
  TermPtr source_;
  Range rows_;
};

}  // namespace

TermPtr placed_term(const TermPtr& source, Range rows) {
  return std::make_shared<PlacedTerm>(source, rows);
}

}  // namespace goldshard
