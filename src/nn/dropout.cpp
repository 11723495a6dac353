#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/record.hpp"
#include "nn/dropper.hpp"
#include "tensor/widening.hpp"

namespace goldshard {

Tensor dropout_mask(const Shape& shape, const DropoutOptions& options) {
  if (!(options.probability >= 0 && options.probability < 1)) {
    refuse("dropout: the probability must be at least 0 and below 1, not ", options.probability);
  }
  const Slice part = options.slice.value_or(Slice(shape));
  if (part.local_shape() != shape) {
    refuse("dropout: a tensor of shape ", shape, " is not the slice ", to_string(part));
  }
  return greater_equal(uniform(part, options.key), options.probability);
}

Dropper::Dropper(const Shape& shape, const DropoutOptions& options)
    : scale_(1 / (1 - options.probability)) {
  if (options.probability != 0) keep_ = dropout_mask(shape, options);
}

Tensor Dropper::operator()(const Tensor& x) const {
  return keep_ ? select(*keep_, x * scale_, 0) : x;
}

Indexing indexing_of(const DropoutOptions& options) {
  if (options.probability == 0 || options.slice) return {};
  return {.mask_fits = std::vector<int>()};
}

Variable dropout(const Variable& x, const DropoutOptions& options) {
  if (options.probability == 0) return x;
  const Dropper drop(x.shape(), options);
  return indexed(
      indexing_of(options),
      record(OpKind::local, "dropout", cast(drop(widened("dropout", x.value())), x.dtype()), {x},
             [drop](const Tensor& dy) { return Gradients{Sum(drop(widened("dropout", dy)))}; }));
}

}  // namespace goldshard
