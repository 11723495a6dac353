#include "train/pass.hpp"

#include <goldshard/tensor/elementwise.hpp>

namespace goldshard {

Slice Pass::outside_region(std::int64_t width) const {
  return Slice({global_batch, length(), width}).with(0, samples).with(1, positions);
}

Slice Pass::inside_region(const Features& features) const {
  return Slice({global_batch, length(), features.total}).with(0, samples).with(2, features.held);
}

Variable Pass::record(const std::string& name, const Variable& x, const Slice& place) const {
  if (trace == nullptr) return x;
  trace->push_back({name, reshape(x.value(), place.local_shape()), place});
  x.on_gradient([name, place, trace = trace, scale = loss_scale](const Tensor& gradient) {
    // In f16 the unscaled gradient would underflow, which is why it was scaled.
    const Tensor unscaled = scale == 1 ? gradient : cast(gradient, DType::f32) / scale;
    trace->push_back({name + ".grad", reshape(unscaled, place.local_shape()), place});
  });
  return x;
}

DropoutOptions Pass::dropout_of(const std::string& module, const Slice& place) const {
  DropoutOptions options{dropout_probability, {seed, module, step}, place};
  if (trace != nullptr && dropout_probability != 0) {
    trace->push_back({module + ".dropout_mask", dropout_mask(place.local_shape(), options), place});
  }
  return options;
}

}  // namespace goldshard
