#pragma once

#include <vector>

#include <goldshard/comm/reduce_op.hpp>
#include <goldshard/tensor/tensor.hpp>

// The local arithmetic of reductions, on tensors of one shape and dtype.
namespace goldshard {

/// One step, rounded to the dtype. `avg` only adds.
[[nodiscard]] Tensor combine(const Tensor& a, const Tensor& b, ReduceOp op);

/// What follows the last step over `ranks` ranks: the division of an `avg`.
[[nodiscard]] Tensor conclude(const Tensor& total, ReduceOp op, int ranks);

/// The whole reduction, with a sum or an average exact and rounded once.
[[nodiscard]] Tensor combine_exactly(const std::vector<Tensor>& parts, ReduceOp op);

/// The whole reduction from left to right, with f16 and bf16 widened to f32 until the end.
[[nodiscard]] Tensor combine_in_f32(const std::vector<Tensor>& parts, ReduceOp op);

/// The elementwise sum of `parts` (f32, f16 or bf16) over `divisor`, rounded once. Unlike a `Sum`
/// it gives -0 where IEEE addition does.
[[nodiscard]] Tensor exact_quotient(std::vector<Tensor> parts, int divisor);

}  // namespace goldshard
