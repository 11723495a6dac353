#pragma once

#include <string>

#include "train/job.hpp"

// For the tests that link the models.
namespace goldshard::test {

[[nodiscard]] inline Job job_of(const std::string& model, const Recipe& recipe = {},
                                const BatchOptions& batches = {}) {
  ModelSource source = open_model(model, recipe.seed);
  return {source, open_batches(batches, source.config, recipe.seed), recipe};
}

/// One of the tiny Hugging Face folders, with its own tokens.
[[nodiscard]] inline Job fixture_job(const std::string& name, const Recipe& recipe = {}) {
  const std::string folder = "fixtures/models/" + name;
  return job_of(folder, recipe, {.tokens = folder + "/tokens.safetensors"});
}

}  // namespace goldshard::test
