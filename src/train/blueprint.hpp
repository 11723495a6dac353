#pragma once

#include <string>

#include "train/modules.hpp"

namespace goldshard {

/// What sets one architecture apart. Each is written once, from the parallel layers; the dense
/// model is the same code on groups of one.
struct Blueprint {
  std::string token_embedding;
  /// Block i is named this, followed by i.
  std::string block_prefix;
  Lookup (*embedding)(Builder&);
  Module (*block)(Builder&, const std::string& name, std::int64_t layer);
  Module (*final_norm)(Builder&);
};

[[nodiscard]] Blueprint gpt2_blueprint();
[[nodiscard]] Blueprint llama_blueprint();

/// Llama's rotary frequencies, after the config's scaling.
[[nodiscard]] Tensor rotary_frequencies(const ModelConfig& config);

}  // namespace goldshard
