#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "io/safetensors.hpp"
#include "train/trainer.hpp"

// A checkpoint holds global tensors, so any layout resumes it. docs/training.md has the format.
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
};

/// A checkpoint on disk. Every failure is an InputError that names the file and the damage.
class Checkpoint {
 public:
  /// Checks the versions, checkpoint.json and config.json. Reads no tensor.
  explicit Checkpoint(const std::filesystem::path& folder);

  [[nodiscard]] const CheckpointInfo& info() const { return info_; }
  /// Make the trainer from this.
  [[nodiscard]] const ModelSource& model() const { return model_; }

  /// Checks every tensor against its digest, sharing that work among the ranks, and loads the
  /// optimizer's state. Collective.
  void restore(Trainer& trainer, const Group& world) const;

 private:
  void verify(const std::string& file, const std::string& name, const Tensor& value) const;

  std::filesystem::path folder_;
  CheckpointInfo info_;
  ModelSource model_;
  SafetensorsReader optimizer_;
};

struct SaveRequest {
  std::filesystem::path folder;
  ModelConfig config;
  std::int64_t step = 0;
  RunSettings settings = {};
  bool interrupted = false;
  std::shared_ptr<const Claim> claim = {};
};

/// Keeps other runs from saving to `folder`. Throws InputError if a checkpoint cannot go there.
[[nodiscard]] std::shared_ptr<const Claim> claim_for_saving(const std::filesystem::path& folder);

/// Rank 0 gathers and writes one tensor at a time. The folder changes in one step, at the end.
/// If it cannot or should not be replaced, the checkpoint goes beside it, and an Error says where.
/// Collective.
void save_checkpoint(const SaveRequest& request, const Trainer& trainer, const Group& world);

}  // namespace goldshard
