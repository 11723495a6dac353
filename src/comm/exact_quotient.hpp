#pragma once

#include <vector>

#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

/// The elementwise sum of `parts` (f32, f16 or bf16) over `divisor`, rounded once. Unlike a `Sum`
/// it gives -0 where IEEE addition does.
[[nodiscard]] Tensor exact_quotient(std::vector<Tensor> parts, int divisor);

}  // namespace goldshard
