#pragma once

#include <array>
#include <filesystem>
#include <set>
#include <string>

#include "train/job.hpp"

// For the tests that link the models.
namespace goldshard::test {

[[nodiscard]] inline Job job_of(const std::string& model, const Recipe& recipe = {},
                                const BatchOptions& batches = {}) {
  ModelSource source = open_model(model, recipe.seed);
  return {source, open_batches(batches, source.config, recipe.seed), recipe};
}

/// The tiny Hugging Face folders in fixtures/models, sorted.
[[nodiscard]] inline std::set<std::string> fixture_names() {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator("fixtures/models"))
    names.insert(entry.path().filename().string());
  return names;
}

/// These also have the batches "left", "right" and "packed".
inline constexpr std::array fixtures_with_batches{"mistral", "gemma2",  "gpt2-batches",
                                                  "mixtral", "gpt_oss", "deepseek_v3"};

/// One of them, with its own tokens.
[[nodiscard]] inline Job fixture_job(const std::string& name, const Recipe& recipe = {},
                                     const std::string& batch = "tokens") {
  const std::string folder = "fixtures/models/" + name;
  return job_of(folder, recipe, {.tokens = folder + "/" + batch + ".safetensors"});
}

}  // namespace goldshard::test
