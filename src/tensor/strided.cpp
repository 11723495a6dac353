#include "tensor/strided.hpp"

#include <new>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "tensor/reader.hpp"

namespace goldshard {

Tensor Strided::into_tensor() && {
  return Tensor(std::make_shared<Strided>(std::move(*this)));
}

bool Strided::is_contiguous() const {
  std::int64_t expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return numel(shape) == 0;
    expected *= shape[axis];
  }
  return true;
}

Tensor contiguous(const Tensor& x) {
  return Strided::of(x).is_contiguous() ? x : clone(x);
}

Tensor clone(const Tensor& x) {
  const auto out = allocate<std::byte>(x.shape(), x.dtype());
  const Reader reader(x);
  parallel_for(x.numel(), elementwise_grain, [&](Range range) {
    reader.copy(range, out.data + range.begin * size_of(x.dtype()));
  });
  return out.tensor;
}

std::shared_ptr<std::byte> allocate_bytes(std::int64_t count) {
  // Aligning by hand is much quicker than the aligned operator new.
  constexpr std::size_t cache_line = 64;
  const std::size_t slack = count < 1024 ? 0 : cache_line;
  std::size_t space = static_cast<std::size_t>(count) + slack;
  void* start = ::operator new(space);
  const std::shared_ptr<void> owner(start, [](void* memory) { ::operator delete(memory); });
  if (slack > 0) std::align(cache_line, count, start, space);
  return {owner, static_cast<std::byte*>(start)};
}

Tensor uninitialized(Shape shape, DType dtype) {
  auto data = allocate_bytes(numel(shape) * size_of(dtype));
  Shape strides = row_major_strides(shape);
  return Strided{std::move(data), dtype, std::move(shape), std::move(strides)}.into_tensor();
}

}  // namespace goldshard
