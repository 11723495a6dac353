#pragma once

#include <cstdint>
#include <optional>

#include "judge/ops/op.hpp"

namespace goldshard {

/// An operand of `scaled_matmul`, as rows along K: a itself, or the transpose of b.
struct ScaledOperand {
  /// Of the codes as stored.
  DType dtype;
  /// Their values, f32 [rows, K].
  Tensor codes;
  /// f32, one for each block of `block_rows` by `block_columns` codes.
  Tensor scales;
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 1;
  /// The scales as they were given, if they have one byte each.
  std::optional<Tensor> scale_bytes = {};
  /// f32 [].
  Tensor tensor_scale = ones({});

  /// In f64, which is exact: what each code is multiplied by, and the products.
  [[nodiscard]] Tensor factors() const;
  [[nodiscard]] Tensor decoded() const;
};

struct ScaledOperands {
  ScaledOperand a;
  ScaledOperand b;
};

/// Tells the kind of scaling from the dtypes and shapes. Throws InputError if they fit none.
[[nodiscard]] ScaledOperands scaled_operands(const OpCall& call);

}  // namespace goldshard
