#include "train/holdings.hpp"

namespace goldshard {

std::span<const graph::Section> sections_of(const graph::Graph& model, const Layout& layout,
                                            int rank) {
  const int stage = layout.index(rank, Axis::pipeline);
  const Range blocks = layout.share(rank, Axis::pipeline, model.layers());
  const auto first_block = model.sections.begin() + 1;
  return {first_block + blocks.begin - (stage == 0 ? 1 : 0),
          first_block + blocks.end + (stage + 1 == layout.pp ? 1 : 0)};
}

std::map<std::string, const graph::Call*> users_of(const graph::Graph& model,
                                                   std::span<const graph::Section> sections) {
  std::map<std::string, const graph::Call*> users;
  for (const graph::Section& section : sections) {
    for (graph::ValueId id = section.begin; id < section.end; ++id) {
      for (const std::string& name : model.calls[id].weights) users[name] = &model.calls[id];
    }
  }
  return users;
}

bool is_summed_over_tensor(const graph::Weight& weight, const Layout& layout) {
  using enum graph::Weight::Sees;
  return weight.sees == own_heads || (weight.sees == own_positions && layout.sequence_parallel);
}

Ring replica_ring(const Layout& layout, bool of_experts) {
  if (of_experts && layout.ep > 1)
    return {"edp", layout.tp * layout.ep, layout.replicas() / layout.ep};
  return {layout.cp > 1 ? "dp+cp" : "dp", layout.tp, layout.replicas()};
}

HeldWeight held_weight(const graph::Weight& weight, const Layout& layout, int rank) {
  HeldWeight held{weight.name, weight.held(layout, rank), std::nullopt};
  if (weight.is_buffer) return held;
  const Ring owners = layout.zero == 0 ? Ring{} : replica_ring(layout, weight.is_of_experts);
  const Range rows = balanced_range(held.slice.local_shape()[0], owners.size, owners.index(rank));
  if (layout.zero == 0 || rows.size() > 0) held.updated = held.slice.narrow(0, rows);
  return held;
}

}  // namespace goldshard
