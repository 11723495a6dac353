#pragma once

#include <optional>
#include <string>

#include <goldshard/nn/layers.hpp>
#include <goldshard/nn/quantize.hpp>

namespace goldshard {

/// A `Linear` whose weight [Out, In] is stored quantized, and decoded for each call. It has the
/// bits of a `Linear` on the decoded weight. Weight and bias are frozen; the input gets a gradient.
class QuantizedLinear {
 public:
  /// Quantizes the weight of `dense`, in its working dtype and along its input features.
  explicit QuantizedLinear(const Linear& dense, const Quantization& format = {});
  /// `name` is that of the weight.
  QuantizedLinear(std::string name, QuantizedTensor weight, std::optional<Tensor> bias = {});

  [[nodiscard]] Variable operator()(const Variable& x) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const QuantizedTensor& weight() const { return weight_; }
  [[nodiscard]] const std::optional<Tensor>& bias() const { return bias_; }

 private:
  std::string name_;
  QuantizedTensor weight_;
  std::optional<Tensor> bias_;
};

}  // namespace goldshard
