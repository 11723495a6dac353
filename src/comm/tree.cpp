// The binomial tree. Counting places from the root, the odd ranks hand their tensor to the rank
// one place before them, then every second of the rest to the rank two places before, and so on:
//
//     ((x[0] + x[1]) + (x[2] + x[3])) + (x[4] + x[5])
//
// The result goes back down the same edges. That is 2 log2(n) steps where the ring takes
// 2 (n - 1), but each moves the whole tensor, so trees suit small tensors on many ranks.

#include <bit>

#include "comm/algorithms.hpp"
#include "comm/combine.hpp"

namespace goldshard {

std::optional<Tensor> tree_reduce(const Call& call, const Tensor& x, ReduceOp op, int root) {
  const int place = call.neighbour(-root);
  Tensor partial = x;
  for (int gap = 1; gap < call.size(); gap *= 2) {
    if ((place & gap) != 0) {
      call.send(partial, call.neighbour(-gap));
      return std::nullopt;
    }
    if (place + gap < call.size()) {
      partial = combine(partial, call.receive(call.neighbour(gap)), op);
    }
  }
  return conclude(partial, op, call.size());
}

Tensor tree_all_reduce(const Call& call, const Tensor& x, ReduceOp op) {
  const int rank = call.rank();
  const std::optional<Tensor> at_root = tree_reduce(call, x, op, 0);
  // A rank's parent lies as far before it as its lowest set bit, and its children at lower bits.
  const int reach =
      at_root ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(call.size()))) : rank & -rank;
  Tensor total = at_root ? *at_root : call.receive(rank - reach);
  for (int gap = reach / 2; gap > 0; gap /= 2) {
    if (rank + gap < call.size()) call.send(total, rank + gap);
  }
  return total;
}

}  // namespace goldshard
