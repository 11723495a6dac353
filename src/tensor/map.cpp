#include "tensor/map.hpp"

#include "core/parallel_for.hpp"
#include "tensor/strided.hpp"

namespace goldshard {

Tensor generate(const Shape& shape, DType dtype, const std::function<void(Range, void*)>& fill) {
  const auto out = allocate<std::byte>(shape, dtype);
  const std::int64_t element_size = size_of(dtype);
  parallel_for(out.tensor.numel(), elementwise_grain, [&](Range part) {
    for_each_chunk(part, [&](Range range) { fill(range, out.data + range.begin * element_size); });
  });
  return out.tensor;
}

}  // namespace goldshard
