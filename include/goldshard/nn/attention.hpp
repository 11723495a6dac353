#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <goldshard/nn/functions.hpp>

namespace goldshard {

struct AttentionOptions {
  /// Multiplies the scores. By default 1 / sqrt(D).
  std::optional<double> scale = {};
  /// The queries are the last T of the S positions, and each sees itself and those before it.
  bool causal = true;
  /// Applied to the probabilities, which are [B, H, T, S].
  DropoutOptions dropout = {};
  /// A causal query sees only the last so many positions, its own included.
  std::optional<std::int64_t> window = {};
  /// Scaled scores pass through `softcap` with this cap.
  std::optional<double> softcap = {};
  /// Booleans that broadcast to [B, H, T, S]: a query sees no key where it is false, whatever else
  /// allows it. A query that is left with no key gives zeros.
  std::optional<Tensor> mask = {};
  /// Floats that broadcast to [B, H, T, S], added to the scores last. -inf masks a key.
  std::optional<Tensor> bias = {};
  /// Integers [B, S], for packed rows: a query sees only the keys that have its own number.
  std::optional<Tensor> documents = {};
  /// Which of the S positions the T queries are, in rising order, if they are not the last.
  std::vector<Range> query_places = {};
  /// Floats [H] of any dtype: one more score in each row of a head, which has no value, as in
  /// gpt-oss. It is not scaled, capped, masked or dropped out. A sink of -inf is the same as none.
  std::optional<Variable> sinks = {};
};

/// softmax(q kᵀ · scale) v, for q [B, T, H, D], k [B, S, KV, D] and v [B, S, KV, E]. The result is
/// [B, T, H, E]. Each run of H / KV query heads shares a key and value head. Except in f64, memory
/// grows with T + S and not with their product.
[[nodiscard]] Variable attention(const Variable& q, const Variable& k, const Variable& v,
                                 const AttentionOptions& options = {});

/// The angle per position of each pair of a head's features: f32 [head_dim / 2].
[[nodiscard]] Tensor rotary_frequencies(std::int64_t head_dim, double theta = 10000);

/// Which two of the d turning features make pair i.
enum class RotaryPairs {
  /// (i, i + d/2), as in Llama.
  halves,
  /// (2i, 2i + 1), as in GPT-J and DeepSeek.
  interleaved,
};

struct RotaryOptions {
  /// The position of the first of the T rows.
  std::int64_t first_position = 0;
  /// Integers [B, T] or [1, T] that take the place of 0, 1, 2, ...; `first_position` is added.
  std::optional<Tensor> positions = {};
  /// Multiplies the cosines and sines, as YaRN and LongRoPE do.
  double scale = 1;
  /// Allows fewer than D/2 frequencies. With d/2 of them, the first d features turn.
  bool partial = false;
  RotaryPairs pairs = RotaryPairs::halves;
};

/// Turns pairs of the features of x [B, T, H, D], each by its position times its frequency.
[[nodiscard]] Variable rotary(const Variable& x, const Tensor& frequencies,
                              const RotaryOptions& options = {});

}  // namespace goldshard
