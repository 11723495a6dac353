#include "tensor/strided.hpp"

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/meter.hpp"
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

Tensor unmetered(const Tensor& x) {
  Strided view = Strided::of(x);
  view.data = Metered::uncounted(view.data);
  return std::move(view).into_tensor();
}

Tensor uninitialized(Shape shape, DType dtype) {
  auto data = allocate_bytes(numel(shape) * size_of(dtype));
  Shape strides = row_major_strides(shape);
  return Strided{std::move(data), dtype, std::move(shape), std::move(strides)}.into_tensor();
}

}  // namespace goldshard
