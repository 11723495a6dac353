#pragma once

#include <filesystem>

#include "model/weights/model_source.hpp"

namespace goldshard {

/// Writes config.json and model.safetensors, in f32, as transformers' `from_pretrained` loads them.
/// Creates `folder` if need be. Reads each weight once, in the graph's order, and
/// holds one at a time.
void write_model_folder(const std::filesystem::path& folder, const ModelSource& model);

}  // namespace goldshard
