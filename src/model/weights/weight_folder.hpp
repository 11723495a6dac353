#pragma once

#include <filesystem>
#include <vector>

#include "model/weights/weight_files.hpp"

// Where a Hugging Face folder keeps its tensors.
namespace goldshard {

struct WeightFolder {
  /// The one file of weights, or the index.
  std::filesystem::path source;
  /// What `source` names. An index may name a tensor that its file lacks.
  std::vector<StoredWeight> listed;
  /// What the files of an index hold besides, apart from copies in a file before the listed one.
  std::vector<StoredWeight> unlisted;
};

/// For a repository in the Hub's cache (models--x--y), the snapshot of its main branch, or else its
/// only one. For any other folder, that folder.
[[nodiscard]] std::filesystem::path snapshot_of(const std::filesystem::path& folder);

[[nodiscard]] WeightFolder open_weight_folder(const std::filesystem::path& folder,
                                              const ModelConfig& config);

}  // namespace goldshard
