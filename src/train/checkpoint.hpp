#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "io/safetensors.hpp"
#include "train/trainer.hpp"

// A checkpoint holds global tensors, so any layout resumes it. docs/files.md has the format.
namespace goldshard {

/// What a run was started with, by the names of the command line's options.
using RunSettings = std::map<std::string, std::string>;

/// What checkpoint.json says.
struct CheckpointInfo {
  /// How many steps are done.
  std::int64_t step = 0;
  RunSettings settings = {};
  double loss_scale = 1;
  /// Of config.json, and of each tensor.
  std::map<std::string, std::string> digests = {};

  bool operator==(const CheckpointInfo&) const = default;
};

/// A checkpoint on disk. Every failure is an InputError that names the file and the damage.
class Checkpoint {
 public:
  /// Checks the versions, checkpoint.json and config.json. Reads no tensor.
  explicit Checkpoint(const std::filesystem::path& folder);

  [[nodiscard]] const CheckpointInfo& info() const { return info_; }
  /// Whether it was opened from `folder`, under any name.
  [[nodiscard]] bool is_from(const std::filesystem::path& folder) const;
  /// Make the trainer from this.
  [[nodiscard]] const ModelSource& model() const { return model_; }

  /// Checks every tensor against its digest, sharing that work among the ranks, and loads the
  /// optimizer's state. Collective.
  void restore(Trainer& trainer, const Group& world) const;

 private:
  void verify(const std::string& file, const std::string& name, const Tensor& value) const;

  std::filesystem::path given_;
  /// Where its files were found.
  std::filesystem::path folder_;
  CheckpointInfo info_;
  ModelSource model_;
  SafetensorsReader optimizer_;
};

struct SaveRequest {
  ModelConfig config;
  std::int64_t step = 0;
  RunSettings settings = {};
  /// Then it goes beside the folder, which keeps what it has.
  bool diverged = false;
};

/// Where a run saves. It replaces only a checkpoint that the run wrote or resumed from, unless
/// `overwrite` is set. Every rank has one, and rank 0's keeps other runs from saving there.
class Saver {
 public:
  /// Throws InputError on rank 0 if a checkpoint cannot or must not go to `folder`.
  Saver(std::filesystem::path folder, bool overwrite, const std::optional<Checkpoint>& resumed,
        Group world);

  /// Whether a save would replace a checkpoint. Only rank 0 knows.
  [[nodiscard]] bool would_replace() const;

  /// Rank 0 gathers and writes one tensor at a time, and returns where they went. The folder
  /// changes in one step, at the end. If it can no longer be replaced, the checkpoint goes beside
  /// it, and an Error says where. Collective.
  std::filesystem::path save(const SaveRequest& request, const Trainer& trainer);

 private:
  using Gather = std::function<Tensor(const std::string&)>;
  std::filesystem::path write(const SaveRequest& request, double loss_scale, const Gather& gather);
  void refuse_foreign() const;

  std::filesystem::path folder_;
  bool overwrite_;
  Group world_;
  std::shared_ptr<const Claim> claim_;
  std::optional<CheckpointInfo> own_;
};

}  // namespace goldshard
