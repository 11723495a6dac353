#pragma once

#include "judge/ops/op.hpp"

namespace goldshard {

/// Whether its first input is [...] or [..., N].
[[nodiscard]] bool is_tiled(const Op& op);

/// What a caller keeps of a result, as tensors of its shape.
using Fields = std::vector<Tensor>;
using Finish = std::function<Fields(const std::string& name, const Bounded& result)>;

/// The op's formula, with `finish` of each result that the call wants. A tiled op sees a few rows
/// at a time, on all cores, with "..." as one axis. For an input that all rows share it must give
/// each row's term of the gradient, and those are added here. A plain matmul sees tiles of its
/// result.
[[nodiscard]] std::map<std::string, Fields> formula_in_tiles(const Op& op, const OpCall& call,
                                                             const Finish& finish,
                                                             std::int64_t tile_elements = 1 << 15);

}  // namespace goldshard
