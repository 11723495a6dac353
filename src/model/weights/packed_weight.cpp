#include "model/weights/packed_weight.hpp"

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

Slice outputs_first(const Slice& part, int in_axis) {
  const Shape& shape = part.global_shape();
  return Slice({shape[1 - in_axis], shape[in_axis]})
      .with(0, part.ranges(1 - in_axis))
      .with(1, part.ranges(in_axis));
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
    : part_(outputs_first(part, in_axis)),
      groups_(read_groups(source, name, part, in_axis, dtype, format)) {}

Shard PackedWeight::decode() const {
  const Range own = part_.ranges(1).front();
  const std::int64_t skipped = own.begin % groups_.format().group_size;
  return {slice(dequantize(groups_), 1, {skipped, skipped + own.size()}), part_};
}

}  // namespace goldshard
