#pragma once

#include <cstdint>

#include <goldshard/autodiff/variable.hpp>

namespace goldshard {

struct CrossEntropyOptions {
  /// Tokens with this label have no loss and no gradient.
  std::int64_t ignore_index = -100;
  /// As in PyTorch: this share of the target is spread evenly over all classes.
  double label_smoothing = 0;
};

/// The loss of each token, in f32, for logits [..., V] and integer labels [...].
///
/// For a mean that is the same under any split, seed `backward` with 1/N for each token, where N
/// counts the valid tokens of all ranks and micro-batches.
[[nodiscard]] Variable cross_entropy(const Variable& logits, const Tensor& labels,
                                     const CrossEntropyOptions& options = {});

}  // namespace goldshard
