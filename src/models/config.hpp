#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace goldshard {

enum class Architecture { gpt2, llama };
enum class Activation { gelu_tanh, gelu_erf, silu, relu };
enum class RopeScaling { none, linear, llama3 };

/// What a transformers config.json says, in one set of names for both architectures.
struct ModelConfig {
  Architecture architecture = Architecture::llama;
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t max_positions = 0;
  double norm_eps = 0;
  Activation activation = Activation::silu;
  bool tie_embeddings = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  bool scale_attention = true;            // Scores are divided by the root of head_dim.
  bool scale_attention_by_layer = false;  // And by the layer's number, counted from 1.

  /// Llama's pad_token_id. As with nn.Embedding's padding_idx, looking up this id passes no
  /// gradient to the embedding; a tied output layer still does.
  std::optional<std::int64_t> padding_id;

  double rope_theta = 10000;
  RopeScaling rope_scaling = RopeScaling::none;
  double rope_factor = 1;
  double rope_low_freq_factor = 1;
  double rope_high_freq_factor = 4;
  std::int64_t rope_original_max_positions = 0;

  double initializer_range = 0.02;

  /// The name of the weights or their index, in the rare case that the config gives one.
  std::string weights_file;
  /// The config.json to save beside f32 weights under their canonical names.
  std::string json;
  /// For the user: where transformers would do otherwise.
  std::vector<std::string> warnings;
};

/// Reads a config.json, given its path or its folder's. Throws an InputError that names the key
/// of anything invalid or unsupported.
[[nodiscard]] ModelConfig read_config(const std::filesystem::path& path);
[[nodiscard]] ModelConfig parse_config(std::string_view json_text, std::string_view source_name);

}  // namespace goldshard
