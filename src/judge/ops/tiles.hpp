#pragma once

#include "judge/ops/op.hpp"

namespace goldshard {

/// Whether its first input is [...] or [..., N].
[[nodiscard]] bool is_tiled(const Op& op);

/// The op's formula. If it is tiled, it sees a few rows at a time, on all
/// cores, with "..." as one axis. For an input that all rows share it must give each row's term of
/// the gradient, and those are added here.
/// `finish(name, result)` is applied to each result, or to each of its tiles.
[[nodiscard]] Results formula_in_tiles(
    const Op& op, const OpCall& call,
    const std::function<Bounded(const std::string&, const Bounded&)>& finish,
    std::int64_t tile_elements = 1 << 15);

}  // namespace goldshard
