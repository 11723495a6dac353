#pragma once

#include <goldshard/nn/quantize.hpp>
#include <goldshard/tensor/sum.hpp>

namespace goldshard {

/// x wᵀ, for x [..., columns.size()] and those `columns` of the decoded w [Out, In]. For a single
/// row of x, the decoded weight is never whole: it is made a few rows at a time, and used in cache.
[[nodiscard]] Sum quantized_product(const Tensor& x, const QuantizedTensor& w, Range columns);

}  // namespace goldshard
