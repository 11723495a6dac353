#include "models/packed_weight.hpp"

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

Range within_groups(Range features, std::int64_t size) {
  const std::int64_t begin = features.begin % size;
  return {begin, begin + features.size()};
}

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
    : in_axis_(in_axis),
      held_(within_groups(part.ranges(in_axis).front(), format.group_size)),
      groups_(read_groups(source, name, part, in_axis, dtype, format)) {}

Tensor PackedWeight::decode() const {
  return transpose(slice(dequantize(groups_), 1, held_), in_axis_, 1);
}

}  // namespace goldshard
