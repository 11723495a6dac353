#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/graph/graph.hpp"

namespace goldshard {

/// What a transformers config.json describes.
struct ModelConfig {
  std::shared_ptr<const graph::Graph> graph;
  /// Whether blocks were left out, whose weights a folder may still hold.
  bool is_cut = false;
  double initializer_range = 0.02;
  /// The name of the weights or their index, in the rare case that the config gives one.
  std::string weights_file;
  /// What files call the module lm_head.
  std::string stored_head;
  /// The weight of the experts' balancing loss that transformers would add.
  double router_loss = 0;
  /// Whether transformers adds an embedding for each of `token_type_ids`, even for 0.
  bool embeds_token_types = false;
  /// A window that attention lacks, but to which transformers' KV cache is cut, and its key.
  struct CacheWindow {
    std::string key;
    std::int64_t size;
  };
  std::optional<CacheWindow> cache_window;
  /// The config.json to save beside f32 weights.
  std::string json;
  /// For the user: where transformers would do otherwise.
  std::vector<std::string> warnings;
};

/// Reads a config.json, given its path or its folder's, and keeps the first `layers` blocks. Throws
/// an InputError that names the key of anything invalid or unsupported.
[[nodiscard]] ModelConfig read_config(const std::filesystem::path& path,
                                      std::optional<std::int64_t> layers = {});

[[nodiscard]] ModelConfig parse_config(std::string_view json_text, std::string_view source_name,
                                       std::optional<std::int64_t> layers = {});

/// The config of "tiny-llama" or "tiny-gpt2".
[[nodiscard]] std::optional<std::string_view> built_in_config(std::string_view name);

}  // namespace goldshard
