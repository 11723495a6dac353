#pragma once

#include <string>
#include <vector>

#include "compare/replay/step.hpp"

// Training loops usually take the loss's mean over a rank's or a micro-batch's own tokens.

namespace goldshard::replay {

/// The batch cut into parts that each take their own mean.
struct Means {
  /// Of each data-parallel rank.
  int micro_batches;
  /// The samples of each, rank by rank.
  std::vector<Range> parts;

  /// "data-parallel ranks" or "2 micro-batches".
  [[nodiscard]] std::string whose() const;
  /// The claim of the mistake of averaging them.
  [[nodiscard]] std::string averaged() const;
  /// How many times more each sample counts in its part's mean than in the mean of all.
  [[nodiscard]] Tensor factors(const Tensor& labels) const;
};

/// By the layout's ranks and micro-batches. A loop may accumulate gradients though the layout does
/// not, so then also by the small counts that divide a rank's samples.
[[nodiscard]] std::vector<Means> likely_means(const Setting& setting);

/// `x` with each sample times its one of `factors`.
[[nodiscard]] Tensor by_sample(const Tensor& x, const Tensor& factors);

}  // namespace goldshard::replay
