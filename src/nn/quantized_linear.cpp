#include <goldshard/nn/quantized_linear.hpp>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

QuantizedTensor quantized_weight(const Linear& dense, const Quantization& format) {
  const Parameter& weight = dense.weight();
  if (!weight.slice().is_whole()) {
    refuse("QuantizedLinear: \"", weight.name(), "\" is a shard; quantize first, and then shard");
  }
  try {
    return quantize(dense.in_axis() == 1 ? weight.value() : transpose(weight.value()), format);
  } catch (const InputError& error) {
    refuse("QuantizedLinear \"", weight.name(), "\": ", error.what());
  }
}

}  // namespace

QuantizedLinear::QuantizedLinear(const Linear& dense, const Quantization& format)
    : QuantizedLinear(dense.weight().name(), quantized_weight(dense, format)) {
  if (dense.bias()) bias_ = dense.bias()->value();
}

QuantizedLinear::QuantizedLinear(std::string name, QuantizedTensor weight,
                                 std::optional<Tensor> bias)
    : name_(std::move(name)), weight_(std::move(weight)), bias_(std::move(bias)) {
  const Shape shape = weight_.shape();
  if (shape.size() != 2) refuse("QuantizedLinear \"", name_, "\": needs a matrix, not ", shape);
  if (bias_ && (bias_->shape() != Shape{shape[0]} || bias_->dtype() != weight_.dtype())) {
    refuse("QuantizedLinear \"", name_, "\": needs a bias ", weight_.dtype(), Shape{shape[0]},
           ", not ", describe(*bias_));
  }
}

Variable QuantizedLinear::operator()(const Variable& x) const {
  const Variable weight = constant(dequantize(weight_));
  return bias_ ? linear(x, weight, constant(*bias_)) : linear(x, weight);
}

}  // namespace goldshard
