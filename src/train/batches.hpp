#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "io/tokens.hpp"
#include "model/config.hpp"

namespace goldshard {

/// The global batch of each step, counted from 0. Ranks call it at the same time.
using Batches = std::function<TokenBatch(std::int64_t step)>;

struct BatchOptions {
  /// At most one of the two files. With neither, the ids are random.
  std::filesystem::path tokens = {};
  std::filesystem::path text = {};
  std::int64_t batch = 6;
  std::int64_t seq = 32;
  /// A third of the random ids are one id.
  bool harsh = false;
};

/// Throws InputError unless every batch will fit the model and have a token to predict.
[[nodiscard]] Batches open_batches(const BatchOptions& options, const ModelConfig& config,
                                   std::uint64_t seed);

/// The label that each position predicts: the next one, and none for the last.
[[nodiscard]] Tensor shifted_labels(const TokenBatch& batch);

/// What a model reads of some rows of a batch. docs/numerics.md says how it follows.
struct ModelInput {
  /// Both [rows, T].
  Tensor ids;
  Tensor positions;
  /// The largest of the whole batch.
  std::int64_t last_position;
  /// [rows, T]. A query sees only the keys that are set, or those of its own document.
  std::optional<Tensor> keys = {};
  std::optional<Tensor> documents = {};
  /// [rows, T]: false at padding.
  std::optional<Tensor> is_real = {};

  [[nodiscard]] ModelInput rows(Range range) const;
  /// `keys` as [rows, 1, 1, T].
  [[nodiscard]] std::optional<Tensor> key_mask() const;
};

/// Padding at the end of a row reaches no other token, so our models compute it as if it were text,
/// unless some of it predicts a label.
enum class Trailing { as_text, masked };

[[nodiscard]] ModelInput model_input(const TokenBatch& batch,
                                     Trailing trailing = Trailing::as_text);

}  // namespace goldshard
