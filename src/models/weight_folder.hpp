#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/weight_files.hpp"

// Where a Hugging Face folder keeps its tensors, and what their keys mean.
namespace goldshard {

struct WeightFolder {
  /// The one file of weights, or the index.
  std::filesystem::path source;
  /// What `source` names. An index may name a tensor that its file lacks.
  std::vector<StoredWeight> listed;
  /// What the files of an index hold besides.
  std::vector<StoredWeight> unlisted;
};

[[nodiscard]] WeightFolder open_weight_folder(const std::filesystem::path& folder,
                                              const ModelConfig& config);

/// The name in GPT2LMHeadModel or LlamaForCausalLM for a key with any prefix and wrappers. Nothing
/// for a buffer, or for a tensor outside the language model, such as a classifier's head.
[[nodiscard]] std::optional<std::string> canonical_name(std::string_view key,
                                                        Architecture architecture);

}  // namespace goldshard
