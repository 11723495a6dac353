// The ring: each rank only ever sends to the next one, and receives from the one before.
//
// The tensor is cut into n chunks. In the reduce-scatter, chunk c sets out from rank c + 1, each
// rank on its way adds its own part, and after n - 1 hops it is complete at rank c:
//
//     ((x[c+1] + x[c+2]) + ...) + x[c]
//
// All n chunks travel at once, so every link is always busy. In the all-gather the complete chunks
// go round once more. A rank sends 2 (n - 1) / n times the tensor, however large n is, but in
// 2 (n - 1) steps. Each hop rounds, and each chunk has another order: the bits depend on n.

#include <goldshard/tensor/views.hpp>

#include "comm/algorithms.hpp"
#include "comm/combine.hpp"

namespace goldshard {

std::vector<Tensor> chunks_of(const Tensor& x, int ranks) {
  return split(reshape(x, {x.numel()}), 0, balanced_sizes(x.numel(), ranks));
}

Tensor ring_reduce_scatter(const Call& call, const std::vector<Tensor>& chunks, ReduceOp op) {
  Tensor partial = chunks[call.neighbour(-1)];
  for (int hop = 1; hop < call.size(); ++hop) {
    partial = combine(call.shift(partial), chunks[call.neighbour(-1 - hop)], op);
  }
  return conclude(partial, op, call.size());
}

Tensor ring_all_reduce(const Call& call, const Tensor& x, ReduceOp op) {
  std::vector<Tensor> chunks = chunks_of(x, call.size());
  chunks[call.rank()] = ring_reduce_scatter(call, chunks, op);
  for (int hop = 1; hop < call.size(); ++hop) {
    chunks[call.neighbour(-hop)] = call.shift(chunks[call.neighbour(1 - hop)]);
  }
  return reshape(concatenate(chunks, 0), x.shape());
}

// The whole tensor as one chunk, which belongs to the root.
std::optional<Tensor> ring_reduce(const Call& call, const Tensor& x, ReduceOp op, int root) {
  const bool sets_out = call.neighbour(-1) == root;
  const Tensor partial = sets_out ? x : combine(call.receive(call.neighbour(-1)), x, op);
  if (call.rank() == root) return conclude(partial, op, call.size());
  call.send(partial, call.neighbour(1));
  return std::nullopt;
}

}  // namespace goldshard
