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

  /// Those of the last two that are there, by name.
  [[nodiscard]] std::map<std::string, Tensor> extras() const;
};

/// Reads safetensors, .npy, JSON or text, told apart by content; docs/files.md has the forms.
/// Labels at masked positions become ignored. The batch is not empty and no id is negative, but
/// whether ids and positions fit a model is for the caller to check.
[[nodiscard]] TokenBatch read_tokens(const std::filesystem::path& path);

}  // namespace goldshard
