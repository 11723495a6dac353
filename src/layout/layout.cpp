#include "layout/layout.hpp"

#include <array>

#include "core/text.hpp"

namespace goldshard {
namespace {

int stride_of(const Layout& layout, Axis axis) {
  int stride = 1;
  for (int inner = 0; inner < static_cast<int>(axis); ++inner)
    stride *= layout.size(static_cast<Axis>(inner));
  return stride;
}

}  // namespace

int Layout::size(Axis axis) const {
  return std::array{tp, dp, pp}.at(static_cast<std::size_t>(axis));
}

int Layout::index(int rank, Axis axis) const {
  return rank / stride_of(*this, axis) % size(axis);
}

int Layout::peer(int rank, Axis axis, int coordinate) const {
  return rank + (coordinate - index(rank, axis)) * stride_of(*this, axis);
}

Range Layout::share(int rank, Axis axis, std::int64_t items) const {
  return balanced_range(items, size(axis), index(rank, axis));
}

Range Layout::positions(int rank, std::int64_t length) const {
  return sequence_parallel ? share(rank, Axis::tensor, length) : Range{0, length};
}

Range Layout::micro_batch(Range samples, int number) const {
  const Range part = balanced_range(samples.size(), micro_batches, number);
  return {samples.begin + part.begin, samples.begin + part.end};
}

ParallelGroups Layout::groups(const Group& world) const {
  return make_parallel_groups(world.with_reduction(reduction), {tp, dp, pp});
}

std::string to_string(const Layout& layout) {
  std::string out;
  const auto mention = [&](bool unusual, const std::string& words) {
    if (unusual) out += (out.empty() ? "" : ", ") + words;
  };
  mention(layout.tp > 1, text("tp ", layout.tp));
  mention(layout.sequence_parallel, "sp");
  mention(layout.dp > 1, text("dp ", layout.dp));
  mention(layout.dp > 1 && !layout.zero, "zero 0");
  mention(layout.pp > 1, text("pp ", layout.pp));
  mention(layout.micro_batches > 1, text(layout.micro_batches, " micro-batches"));
  mention(layout.reduction == Reduction::rounded, "rounded");
  return out.empty() ? "one rank" : out;
}

}  // namespace goldshard
