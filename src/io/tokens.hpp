#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

/// The label of a position that the loss leaves out.
inline constexpr std::int64_t ignored_label = -100;

/// All are i64 [batch, seq], as transformers takes them: the labels are not shifted.
struct TokenBatch {
  Tensor input_ids;
  Tensor labels;
  /// Absent where they would change nothing.
  std::optional<Tensor> attention_mask = {};
  std::optional<Tensor> position_ids = {};
  /// Whether the file had token types, which are all 0.
  bool has_token_types = false;

  /// The mask and the positions, if they are there, by name.
  [[nodiscard]] std::map<std::string, Tensor> extras() const;
};

/// Reads safetensors, .npy, JSON or text, told apart by content; docs/files.md has the forms.
/// Without labels, every unmasked token is one. The batch is not empty and no id is negative, but
/// whether ids and positions fit a model is for the caller to check.
[[nodiscard]] TokenBatch read_tokens(const std::filesystem::path& path);

}  // namespace goldshard
