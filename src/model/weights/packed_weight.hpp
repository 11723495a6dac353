#pragma once

#include <string>

#include <goldshard/nn/quantize.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "model/weights/model_source.hpp"

namespace goldshard {

/// One rank's part of a quantized weight matrix.
///
/// A split by heads may cut a quantization group. So the rank reads and keeps every group that its
/// part touches; and since a group's codes depend on that group alone, they are the dense run's.
class PackedWeight {
 public:
  /// Groups run along `in_axis`, on which `part` has one range.
  PackedWeight(const ModelSource& source, const std::string& name, const Slice& part, int in_axis,
               DType dtype, const Quantization& format);

  /// The terms of x wᵀ, where w is the decoded part as [Out, In].
  [[nodiscard]] Sum times(const Tensor& x) const;

 private:
  Range inputs_;
  QuantizedTensor groups_;
};

}  // namespace goldshard
