#pragma once

#include <optional>
#include <vector>

#include <goldshard/comm/reduce_op.hpp>

#include "comm/call.hpp"

// The reductions that pass data between neighbours. The ranks have already agreed on `call`.
namespace goldshard {

/// `x`, flattened and cut into one balanced chunk for each rank.
[[nodiscard]] std::vector<Tensor> chunks_of(const Tensor& x, int ranks);

/// Rank r returns the reduction of everyone's `chunks[r]`.
[[nodiscard]] Tensor ring_reduce_scatter(const Call& call, const std::vector<Tensor>& chunks,
                                         ReduceOp op);
[[nodiscard]] Tensor ring_all_reduce(const Call& call, const Tensor& x, ReduceOp op);
[[nodiscard]] std::optional<Tensor> ring_reduce(const Call& call, const Tensor& x, ReduceOp op,
                                                int root);

[[nodiscard]] std::optional<Tensor> tree_reduce(const Call& call, const Tensor& x, ReduceOp op,
                                                int root);
[[nodiscard]] Tensor tree_all_reduce(const Call& call, const Tensor& x, ReduceOp op);

}  // namespace goldshard
