#include "tensor/matrix_view.hpp"

#include "core/rounding.hpp"
#include "tensor/convert.hpp"
#include "tensor/strided.hpp"

namespace goldshard {

MatrixView::MatrixView(const Tensor& x, std::int64_t batch, Range lines)
    : dtype_(x.dtype()), count_(lines.size()) {
  const Strided& view = Strided::of(x);
  const std::size_t line_axis = view.shape.size() - 2;
  line_stride_ = view.strides[line_axis];
  step_ = view.strides[line_axis + 1];
  std::int64_t offset = lines.begin * line_stride_;
  for (std::size_t axis = line_axis; axis-- > 0;) {
    offset += batch % view.shape[axis] * view.strides[axis];
    batch /= view.shape[axis];
  }
  data_ = view.data.get() + offset * size_of(dtype_);
}

Lines<float> MatrixView::copy(Range steps, float* scratch) const {
  // The copy keeps the orientation of the source, so that both are walked in order.
  const bool by_step = line_stride_ == 1 && count_ > 1;
  const std::int64_t outer = by_step ? steps.size() : count_;
  const std::int64_t inner = by_step ? count_ : steps.size();
  const std::int64_t outer_stride = by_step ? step_ : line_stride_;
  const std::int64_t inner_stride = by_step ? 1 : step_;
  visit_float(dtype_, [&]<class Stored>(Stored) {
    for (std::int64_t i = 0; i < outer; ++i) {
      const Stored* from = in_place<Stored>(steps.begin).data + i * outer_stride;
      float* to = scratch + i * inner;
      if (inner_stride == 1) {
        for (std::int64_t j = 0; j < inner; j += 32)
          __builtin_prefetch(from + 8 * outer_stride + j);
        load(from, dtype_, to, inner);
      } else {
        for (std::int64_t j = 0; j < inner; ++j)
          to[j] = static_cast<float>(widen(from[j * inner_stride]));
      }
    }
  });
  return by_step ? Lines<float>{scratch, count_, 1, inner}
                 : Lines<float>{scratch, count_, inner, 1};
}

}  // namespace goldshard
