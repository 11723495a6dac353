#pragma once

#include <cstdint>
#include <vector>

#include <goldshard/comm/group.hpp>
#include <goldshard/nn/attention.hpp>

namespace goldshard {

enum class ContextOrder {
  /// Of 2n balanced pieces, rank r has the r-th from each end, so causal attention costs all alike.
  zigzag,
  /// Rank r has the r-th of n.
  contiguous,
};

/// Context parallelism: each rank holds some positions of every sample, through all layers. Only
/// attention looks across them. A rank gathers all keys and values for it, and computes the scores
/// of its own queries alone. To the weights, the ranks are data-parallel ones.
class ContextSplit {
 public:
  /// For rows of any `length`.
  ContextSplit(std::int64_t length, Group group, ContextOrder order = ContextOrder::zigzag);

  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] const Group& group() const { return group_; }
  /// This rank's, in rising order.
  [[nodiscard]] const std::vector<Range>& positions() const { return positions_; }
  /// Those positions of [B, T, ...].
  [[nodiscard]] Tensor own(const Tensor& whole) const;

  /// `attention` for this rank's positions of q, k and v. A mask, a bias or a dropout's slice has
  /// this rank's queries and all keys; that slice is the default. `query_places` must be left out.
  /// `sinks` are a weight like any other: each rank has the terms of its own queries. Collective,
  /// in backward too.
  [[nodiscard]] Variable attention(const Variable& q, const Variable& k, const Variable& v,
                                   AttentionOptions options = {}) const;

  /// A step of that: all positions of `x`, in order. In backward each owner gets their gradient,
  /// rounded. So pass the result through `copy_to_region`, after any other gather.
  [[nodiscard]] Variable gather(const Variable& x) const;

 private:
  std::int64_t length_;
  Group group_;
  ContextOrder order_;
  std::vector<Range> positions_;
};

}  // namespace goldshard
