#include "model/weights/packed_weight.hpp"

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "nn/dequantize.hpp"

namespace goldshard {
namespace {

QuantizedTensor read_groups(const ModelSource& source, const std::string& name, const Slice& part,
                            int in_axis, DType dtype, const Quantization& format) {
  const std::int64_t size = format.group_size;
  const std::int64_t inputs = part.global_shape()[in_axis];
  if (inputs % size != 0) {
    refuse("cannot quantize ", name, " in groups of ", size, ": it has ", inputs,
           " input features; choose a --group-size that divides them");
  }
  const Range own = part.ranges(in_axis).front();
  const Range touched{own.begin / size * size, ceil_div(own.end, size) * size};
  const Tensor weight = cast(source.read(name, part.with(in_axis, touched)), dtype);
  try {
    return quantize(transpose(weight, in_axis, 1), format);
  } catch (const InputError& error) {
    refuse(name, ": ", error.what());
  }
}

}  // namespace

PackedWeight::PackedWeight(const ModelSource& source, const std::string& name, const Slice& part,
                           int in_axis, DType dtype, const Quantization& format)
    : inputs_(part.ranges(in_axis).front()),
      groups_(read_groups(source, name, part, in_axis, dtype, format)) {}

Sum PackedWeight::times(const Tensor& x) const {
  const std::int64_t skipped = inputs_.begin % groups_.format().group_size;
  return quantized_product(x, groups_, {skipped, skipped + inputs_.size()});
}

}  // namespace goldshard
