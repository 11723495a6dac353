#include <algorithm>
#include <array>

#include "model/architecture.hpp"

namespace goldshard::models {
namespace {

// The key that gives some layer's cache a window which we do not apply. Any layer_types decide
// alone.
const char* unread_window(const Config& config, bool reads_windows) {
  if (config.has("layer_types")) {
    const Json& types = config.at("layer_types");
    const auto is_full = [](const Json& type) { return type == "full_attention"; };
    return reads_windows || std::all_of(types.begin(), types.end(), is_full) ? nullptr
                                                                             : "layer_types";
  }
  if (!reads_windows && config.has("sliding_window")) return "sliding_window";
  return config.has("attention_chunk_size") ? "attention_chunk_size" : nullptr;
}

std::string type_of(const Json& value) {
  if (value.is_number()) return value.is_number_float() ? "float" : "int";
  return value.is_boolean() ? "bool" : value.is_string() ? "str" : "";
}

// transformers insists on the type of each key's default, where we take 64.0 for 64 and 1 for true.
void check_types(const Config& config, const Json& types) {
  for (const auto& entry : types.items()) {
    const std::string& key = entry.key();
    const bool has_default = !entry.value().is_null();
    if (!has_default && config.has(key) && config.at(key).is_array())
      continue;  // Its reader's job.
    const bool may_be_null = !has_default || key == "num_key_value_heads" || key.ends_with("_id") ||
                             key == "sliding_window" || key == "q_lora_rank" ||
                             key.ends_with("softcapping");
    const std::string type = has_default ? type_of(entry.value()) : "int";
    if (config.is_given(key) && !(config.has(key) ? type_of(config.at(key)) == type : may_be_null))
      config.warn_unloadable(key, "be of type ", type, may_be_null ? " or null" : "");
  }
}

}  // namespace

void refuse_unsupported(const Config& config) {
  constexpr std::array<std::pair<const char*, const char*>, 7> features{{
      {"quantization_config", "quantized checkpoints are"},
      {"quantization", "quantized checkpoints are"},  // As MLX writes it.
      {"per_layer_config", "settings for single layers are"},
      {"configuration_files", "configs for each version of transformers are"},
      {"add_cross_attention", "cross-attention is"},
      {"pruned_heads", "pruned heads are"},
      {"rope_interleaved", "interleaved rotary pairs are"},
  }};
  for (const auto& [key, feature] : features) {
    if (config.is_set(key)) config.reject(key, feature, " not supported");
  }
  if (!config.flag("is_causal", true)) config.reject("is_causal", "attention must be causal");
}

std::optional<ModelConfig::CacheWindow> cache_window(const Config& config, const Json& defaults) {
  const char* key = unread_window(config, defaults.contains("sliding_window"));
  if (key == nullptr) return std::nullopt;
  std::optional<std::int64_t> least;
  for (const char* size : {"sliding_window", "attention_chunk_size"}) {
    if (config.has(size))
      least = std::min(least.value_or(INT64_MAX), as_integer(config.at(size)).value_or(0));
  }
  return ModelConfig::CacheWindow{key, least.value_or(0)};
}

void check_keys(const Config& config, const Architecture& architecture, const Json& defaults) {
  refuse_unsupported(config);
  const auto object = [&](const char* key, const char* reason) {
    if (!architecture.is_lenient) config.reject(key, reason);
    config.warn(key, reason);
  };
  if (const char* key = unread_window(config, defaults.contains("sliding_window"))) {
    object(key,
           "this architecture attends to every earlier token, and only transformers' KV cache "
           "applies the window");
  }
  if (config.is_set("use_bidirectional_attention"))
    object("use_bidirectional_attention", "this architecture's attention is causal");

  Json types{{"initializer_range", 0.02},
             {"use_cache", true},
             {"bos_token_id", nullptr},
             {"pad_token_id", nullptr}};
  types.update(defaults);
  check_types(config, types);
}

}  // namespace goldshard::models
