#pragma once

#include <cstdint>
#include <filesystem>

#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

/// The label of a position that the loss leaves out.
inline constexpr std::int64_t ignored_label = -100;

/// Both are i64 [batch, seq]. Labels are unshifted, as transformers takes them.
struct TokenBatch {
  Tensor input_ids;
  Tensor labels;
};

/// Reads safetensors, .npy, JSON or text, told apart by content; docs/files.md has the forms.
/// Right padding under an attention mask becomes ignored labels. The batch is not empty and no id
/// is negative, but whether ids fit the vocabulary is for the caller to check.
[[nodiscard]] TokenBatch read_tokens(const std::filesystem::path& path);

}  // namespace goldshard
