#pragma once

#include <filesystem>
#include <string>

#include "io/json.hpp"

// Digests of what files say, and not of their bytes: another tool may lay them out anew.
namespace goldshard {

/// White space, the order of keys and the spelling of numbers do not count.
[[nodiscard]] std::string json_digest(Json json);

/// Of a .json file's value, or of all the tensors in a safetensors file.
[[nodiscard]] std::string file_digest(const std::filesystem::path& path);

}  // namespace goldshard
