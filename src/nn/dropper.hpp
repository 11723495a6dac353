#pragma once

#include <optional>

#include <goldshard/nn/functions.hpp>

#include "autodiff/record.hpp"

namespace goldshard {

/// For an op that draws this dropout.
[[nodiscard]] Indexing indexing_of(const DropoutOptions& options);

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
