#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

#include "io/safetensors.hpp"
#include "model/config.hpp"

namespace goldshard {

/// A tensor in a checkpoint, under the key that it has there.
struct StoredWeight {
  SafetensorsReader file;
  std::string key;
};

/// The weights in a Hugging Face folder, under their canonical names. Threads may share it.
class WeightFiles {
 public:
  /// Throws InputError if a weight is missing, is ambiguous, has the wrong shape or type, or has no
  /// place in the model. Reads only headers, unless a tied weight is stored twice.
  WeightFiles(const std::filesystem::path& folder, const ModelConfig& config);

  /// `part` of a parameter as f32. The part's global shape must be the parameter's.
  [[nodiscard]] Tensor read(const std::string& name, const Slice& part) const;

 private:
  // One tensor, or for experts several matrices, whose rows lie end to end.
  std::map<std::string, std::vector<StoredWeight>> weights_;
};

}  // namespace goldshard
