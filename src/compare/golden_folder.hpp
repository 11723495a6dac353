#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "golden/manifest.hpp"
#include "io/safetensors.hpp"
#include "io/tokens.hpp"
#include "model/weights/weight_files.hpp"

namespace goldshard {

/// An open golden folder, whose manifest, config and dense file are known to fit each other.
class GoldenFolder {
 public:
  /// Reads no tensor but the batch, so only the manifest and the config are known to be undamaged.
  explicit GoldenFolder(const std::filesystem::path& path);
  GoldenFolder(const GoldenFolder&) = delete;
  GoldenFolder& operator=(const GoldenFolder&) = delete;

  /// Throws InputError if the manifest has a digest of `file`, and the file does not match it.
  void verify(const std::string& file) const;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const graph::Graph& model() const { return *config_.graph; }
  [[nodiscard]] const TokenBatch& batch() const { return batch_; }

  /// Null if there is no such tensor.
  [[nodiscard]] const ManifestTensor* find(const std::string& name) const;
  /// Also of a tensor that --only left out.
  [[nodiscard]] const ManifestTensor& placement(const std::string& name) const;
  /// A tensor that the manifest lists, or any weight.
  [[nodiscard]] Tensor read(const std::string& name) const;
  /// Which elements of that part of a tensor lie at masked positions. Nothing if none can.
  [[nodiscard]] std::optional<Tensor> padding(const std::string& name, const Slice& part) const;
  /// An Adam moment as it was before the step.
  [[nodiscard]] Tensor earlier_moment(const std::string& name) const;

  /// Whether a masked position has a label to predict. Only then do its values reach the loss.
  [[nodiscard]] bool predicts_from_padding() const;

 private:
  [[nodiscard]] ModelConfig verified_config() const;
  void check_consistency() const;

  std::filesystem::path path_;
  Manifest manifest_;
  ModelConfig config_;
  SafetensorsReader dense_;
  TokenBatch batch_;
  std::optional<SafetensorsReader> moments_;
  std::map<std::string, const ManifestTensor*> held_;
  std::map<std::string, const ManifestTensor*> made_;
  std::optional<WeightFiles> weights_;  // If the dense file lacks some.
};

}  // namespace goldshard
