#include "models/config_warnings.hpp"

#include <algorithm>

namespace goldshard {
namespace {

// The types that GPT2Config and LlamaConfig insist on, where we take 64.0 for 64 and 1 for true.
constexpr std::string_view gpt2_types = R"({
  "int": ["vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "hidden_size",
          "max_position_embeddings", "num_attention_heads", "num_hidden_layers"],
  "int or null": ["n_inner", "pad_token_id", "bos_token_id"],
  "float": ["layer_norm_epsilon", "initializer_range"],
  "bool": ["scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn",
           "add_cross_attention", "tie_word_embeddings", "use_cache"],
  "str": ["activation_function"]})";
constexpr std::string_view llama_types = R"({
  "int": ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
          "num_attention_heads", "max_position_embeddings"],
  "int or null": ["num_key_value_heads", "head_dim", "pad_token_id", "bos_token_id",
                  "pretraining_tp"],
  "float": ["rms_norm_eps", "initializer_range"],
  "bool": ["attention_bias", "mlp_bias", "tie_word_embeddings", "use_cache"],
  "str": ["hidden_act"]})";

bool has_type(const Json& value, std::string_view type) {
  if (value.is_null()) return type.ends_with("null");
  if (value.is_number()) return type.starts_with(value.is_number_float() ? "float" : "int");
  return value.is_boolean() ? type == "bool" : value.is_string() && type == "str";
}

// The key that gives some layer's cache a window, or none. Any layer_types decide alone.
const char* window_key(const ConfigFields& fields) {
  if (fields.has("layer_types")) {
    const Json& types = fields.at("layer_types");
    const auto is_full = [](const Json& type) { return type == "full_attention"; };
    return std::all_of(types.begin(), types.end(), is_full) ? nullptr : "layer_types";
  }
  for (const char* key : {"sliding_window", "attention_chunk_size"}) {
    if (fields.has(key)) return key;
  }
  return nullptr;
}

}  // namespace

std::vector<std::string> config_warnings(const ConfigFields& fields, const ModelConfig& config) {
  std::vector<std::string> warnings;
  if (const char* key = window_key(fields)) {
    warnings.push_back(fields.remark(key, "goldshard attends to every earlier token, but",
                                     " transformers applies the window when it generates"));
  }
  const auto unloadable = [&](const std::string& key, const auto&... rule) {
    warnings.push_back(fields.remark(key,
                                     "transformers 5 cannot load this config, or a model saved",
                                     " with it, because it must ", rule...));
  };
  const bool is_llama = config.architecture == Architecture::llama;
  const Json types = Json::parse(is_llama ? llama_types : gpt2_types);
  for (const auto& type : types.items()) {
    for (const Json& key : type.value()) {
      if (!fields.contains(key) || has_type(fields.at(key), type.key())) continue;
      unloadable(key, "be of type ", type.key());
    }
  }
  if (fields.has("layer_types") && std::ssize(fields.at("layer_types")) != config.layers) {
    unloadable("layer_types", "list ", config.layers, " layers");
  }
  if (!is_llama) return warnings;
  if (fields.has("pad_token_id") && !config.padding_id) {
    unloadable("pad_token_id", "be one of the ", config.vocab_size, " token ids");
  }
  if (config.hidden_size % config.heads != 0) {
    unloadable("hidden_size", "be a multiple of the ", config.heads, " attention heads");
  }
  if (config.initializer_range > 1) unloadable("initializer_range", "be at most 1");
  return warnings;
}

}  // namespace goldshard
