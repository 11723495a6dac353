#pragma once

#include <string>
#include <vector>

#include "compare/replay/step.hpp"

namespace goldshard::replay {

/// The samples and positions of [B, T, ...] that a rank attends from, and routes.
[[nodiscard]] Slice tokens_of(const Layout& layout, int rank, const Shape& shape);
/// `x` with zeros at all others.
[[nodiscard]] Tensor only_tokens_of(const Tensor& x, const Layout& layout, int rank);

/// How context ranks may misnumber their tokens.
struct Numbering {
  /// [T]: what its owner takes each position for.
  Tensor places;
  /// Completes "each context rank counts its positions".
  std::string words;
};

/// None without context ranks.
[[nodiscard]] std::vector<Numbering> local_numberings(const Setting& setting);

/// [T]: the context rank of each position.
[[nodiscard]] Tensor context_owners(const Setting& setting);

}  // namespace goldshard::replay
