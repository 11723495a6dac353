#pragma once

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {

/// What the exact `all_reduce` of floats computes, without regard for speed: every rank gets every
/// rank's values, and rounds their sum once. The real one has each rank add only its own part, and
/// nearly always finds that f64 is exact. A test holds the two to the same bits.
[[nodiscard]] inline Tensor plain_all_reduce(const Tensor& x, const Group& group, int divisor = 1) {
  const Tensor all = gather_tensor(unsqueeze(x, 0), group, 0);  // [ranks, ...]
  const Tensor total = Sum::over(all, {0}).round(x.dtype(), {.divisor = divisor});
  // A `Sum` of zeros is +0, but IEEE addition gives -0 if all are.
  const Tensor largest = max(all, 0);
  return select(logical_and(equal(largest, 0), equal(min(all, 0), 0)), largest, total);
}

}  // namespace goldshard
