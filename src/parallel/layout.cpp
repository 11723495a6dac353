#include "parallel/layout.hpp"

#include <array>

#include "core/text.hpp"
#include "parallel/placement.hpp"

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
  return std::array{tp, cp, dp, pp}.at(static_cast<std::size_t>(axis));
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

std::vector<Range> Layout::queries(int rank, std::int64_t length) const {
  return context_positions(length, cp, index(rank, Axis::context), cp_order);
}

std::vector<Range> Layout::positions(int rank, std::int64_t length) const {
  const Slice own = Slice({length}).with(0, queries(rank, length));
  if (!sequence_parallel) return own.ranges(0);
  return own.narrow(0, share(rank, Axis::tensor, own.local_shape()[0])).ranges(0);
}

Range Layout::micro_batch(Range samples, int number) const {
  const Range part = balanced_range(samples.size(), micro_batches, number);
  return {samples.begin + part.begin, samples.begin + part.end};
}

ParallelGroups Layout::groups(const Group& world) const {
  return make_parallel_groups(world.with_reduction(reduction), {tp, dp, pp, cp, ep});
}

void check_sizes(const Layout& layout) {
  const std::int64_t ranks = numel({layout.tp, layout.cp, layout.dp, layout.pp});
  if (ranks > 1 << 30) refuse("a layout of ", ranks, " ranks is too large");
  if (layout.replicas() % layout.ep != 0) {
    refuse("--ep ", layout.ep, " must divide --dp times --cp, which is ", layout.replicas(),
           "; those ranks share out the experts");
  }
}

std::string to_string(const Layout& layout) {
  std::string out;
  const auto mention = [&](bool unusual, const std::string& words) {
    if (unusual) out += (out.empty() ? "" : ", ") + words;
  };
  mention(layout.tp > 1, text("tp ", layout.tp));
  mention(layout.sequence_parallel, "sp");
  mention(layout.cp > 1, text("cp ", layout.cp));
  mention(layout.cp > 1 && layout.cp_order == ContextOrder::contiguous, "contiguous");
  mention(layout.dp > 1, text("dp ", layout.dp));
  mention(layout.ep > 1, text("ep ", layout.ep));
  mention(layout.replicas() > 1 && layout.zero != 1, text("zero ", layout.zero));
  mention(layout.pp > 1, text("pp ", layout.pp));
  mention(layout.micro_batches > 1, text(layout.micro_batches, " micro-batches"));
  mention(layout.pp > 1 && layout.schedule == Schedule::one_forward_one_backward, "1f1b");
  mention(layout.recompute, "recompute");
  mention(layout.reduction == Reduction::rounded, "rounded");
  return out.empty() ? "one rank" : out;
}

}  // namespace goldshard
