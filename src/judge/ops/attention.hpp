#pragma once

#include "judge/ops/op.hpp"

namespace goldshard {

/// A call of attention, whatever its layout and its ways of masking.
class AttentionCall {
 public:
  /// Throws InputError if the heads, the mask or the documents do not fit.
  explicit AttentionCall(const OpCall& call);

  /// q, k, v or out.grad as [B, H or KV, T or S, D or E].
  [[nodiscard]] Tensor by_head(const std::string& name) const;
  /// From those axes to the call's own, or back.
  [[nodiscard]] Tensor swapped(const Tensor& x) const;
  /// The rows [T or S, D or E] that a query head of a sample works on, in f64.
  [[nodiscard]] Tensor of_head(const std::string& name, std::int64_t sample,
                               std::int64_t head) const;

  /// Booleans [T, S]: what causality and the window leave to those queries.
  [[nodiscard]] Tensor visible(Range queries) const;
  /// Integers [B, S]: the input of this name, which has no flag, or what cu_seqlens stands for.
  [[nodiscard]] std::optional<Tensor> documents() const;
  /// All that masks those queries of one head, as f64 [T, S] to add to the scores.
  [[nodiscard]] Tensor bias(std::int64_t sample, std::int64_t head, Range queries) const;

  [[nodiscard]] double scale() const;

  /// B, H, T and S.
  Shape scores;
  /// How many keys later than causality allows a query may see.
  std::int64_t slip = 0;

 private:
  const OpCall& call_;
};

[[nodiscard]] NamedTensors run_attention(const OpCall& call, const AttentionCall& at,
                                         const Group& world);
[[nodiscard]] Results attention_formula(const OpCall& call);
[[nodiscard]] Mistakes attention_mistakes(const OpCall& call, const NamedTensors& kernel);

}  // namespace goldshard
