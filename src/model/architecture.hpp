#pragma once

#include <string_view>
#include <vector>

#include "model/config.hpp"
#include "model/config_fields.hpp"
#include "model/graph/builder.hpp"

namespace goldshard::models {

using namespace graph;

/// Each is defined by a file of architectures/, and listed in registry.cpp.
struct Architecture {
  /// The config's `model_type`, and transformers' class for the language model.
  std::string_view type;
  std::string_view class_name;
  /// As JSON: transformers' default for each key that is read. The keys that an architecture does
  /// not read (dropout rates, generation settings) must not change its logits or gradients.
  std::string_view defaults;
  /// Returns the logits.
  Value (*build)(const Config& config, const Scope& root);

  /// What saved files call the module lm_head.
  std::string_view stored_head = "lm_head";
  /// Whether the keys of other architectures' attention get a warning, and are not refused.
  /// transformers' forward pass ignores them too.
  bool is_lenient = false;
  bool embeds_token_types = false;
  /// If the language model is part of a larger one: the `model_type` of its `text_config`, which
  /// `defaults` and `build` are then about.
  std::string_view text_type = {};
};

[[nodiscard]] std::vector<const Architecture*> architectures();

/// Refuses what no architecture computes.
void refuse_unsupported(const Config& config);
/// Refuses that and what this one would ignore, and warns where
/// transformers could not load the config.
void check_keys(const Config& config, const Architecture& architecture, const Json& defaults);

[[nodiscard]] std::optional<ModelConfig::CacheWindow> cache_window(const Config& config,
                                                                   const Json& defaults);

}  // namespace goldshard::models
