#pragma once

#include <optional>

#include <goldshard/nn/functions.hpp>

namespace goldshard {

/// One draw of dropout, which is applied to a value and later to its gradient.
class Dropper {
 public:
  Dropper(const Shape& shape, const DropoutOptions& options);

  /// `x` is already widened.
  [[nodiscard]] Tensor operator()(const Tensor& x) const;

 private:
  std::optional<Tensor> keep_;
  double scale_;
};

}  // namespace goldshard
