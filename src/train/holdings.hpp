#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "model/graph/graph.hpp"

// What a rank holds of a model, from the graph and the layout alone.
namespace goldshard {

/// Its stage's blocks. The first stage has the embedding too, and the last the output layer.
[[nodiscard]] std::span<const graph::Section> sections_of(const graph::Graph& model,
                                                          const Layout& layout, int rank);

/// The last call in `sections` that uses each weight.
[[nodiscard]] std::map<std::string, const graph::Call*> users_of(
    const graph::Graph& model, std::span<const graph::Section> sections);

/// Whether each tensor rank has only some of the terms of its gradient.
[[nodiscard]] bool is_summed_over_tensor(const graph::Weight& weight, const Layout& layout);

/// A group of ranks that lie `stride` apart.
struct Ring {
  std::string_view name = {};
  int stride = 1;
  int size = 1;

  [[nodiscard]] int index(int rank) const { return rank / stride % size; }
  [[nodiscard]] int peer(int rank, int i) const { return rank + (i - index(rank)) * stride; }
};

/// The ranks that hold the same shard of a weight, or of an expert's, and among which ZeRO cuts it.
[[nodiscard]] Ring replica_ring(const Layout& layout, bool of_experts = false);

struct HeldWeight {
  std::string name;
  Slice slice;
  /// The part for which this rank keeps optimizer state, if there is any.
  std::optional<Slice> updated;
};

[[nodiscard]] HeldWeight held_weight(const graph::Weight& weight, const Layout& layout, int rank);

}  // namespace goldshard
