#include "models/config.hpp"

#include <array>

#include "io/safetensors_header.hpp"
#include "io/text_file.hpp"
#include "models/config_fields.hpp"
#include "models/config_warnings.hpp"

// Keys and defaults are those of transformers 4 and 5. Keys that are not named here (dropout rates,
// generation settings, other tools' notes) change neither the logits nor the gradients.
namespace goldshard {
namespace {

constexpr std::int64_t max_layers = 1 << 12;
constexpr std::int64_t max_parameters = std::int64_t{1} << 44;
constexpr std::nullopt_t required = std::nullopt;

Architecture read_architecture(const ConfigFields& fields) {
  const std::string type = fields.string("model_type", "");
  // The oldest configs name only the class.
  const std::string classes =
      type.empty() && fields.has("architectures") ? fields.at("architectures").dump() : "";
  if (type == "gpt2" || type == "gpt-sw3" || classes.starts_with("[\"GPT2")) {
    return Architecture::gpt2;
  }
  if (type == "llama" || classes.starts_with("[\"Llama")) return Architecture::llama;
  fields.reject("model_type", R"(the supported models are "gpt2" and "llama")");
}

Activation read_activation(const ConfigFields& fields, const char* key, const char* fallback) {
  using enum Activation;
  constexpr std::array<std::pair<std::string_view, Activation>, 10> known{{
      {"gelu_new", gelu_tanh},
      {"gelu_pytorch_tanh", gelu_tanh},
      {"gelu_python_tanh", gelu_tanh},
      {"gelu_fast", gelu_tanh},
      {"gelu_accurate", gelu_tanh},
      {"gelu", gelu_erf},
      {"gelu_python", gelu_erf},
      {"silu", silu},
      {"swish", silu},
      {"relu", relu},
  }};
  const std::string wanted = fields.string(key, fallback);
  for (const auto& [name, activation] : known) {
    if (name == wanted) return activation;
  }
  fields.reject(key, "the supported activations are gelu, gelu_new, silu and relu");
}

void refuse_unsupported(const ConfigFields& fields) {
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
    if (fields.is_set(key)) fields.reject(key, feature, " not supported");
  }
  if (!fields.flag("is_causal", true)) fields.reject("is_causal", "attention must be causal");
}

ModelConfig read_gpt2(const ConfigFields& fields) {
  // transformers takes the common names too, and lets them win.
  const auto key = [&](const char* common, const char* own) {
    return fields.has(common) ? common : own;
  };
  ModelConfig config{.architecture = Architecture::gpt2, .attention_bias = true, .mlp_bias = true};
  config.vocab_size = fields.size("vocab_size", 50257);
  config.hidden_size = fields.size(key("hidden_size", "n_embd"), 768);
  config.intermediate_size = fields.size("n_inner", 4 * config.hidden_size);
  config.layers = fields.size(key("num_hidden_layers", "n_layer"), 12, max_layers);
  const char* heads = key("num_attention_heads", "n_head");
  config.heads = config.kv_heads = fields.size(heads, 12);
  if (config.hidden_size % config.heads != 0) {
    fields.reject(heads, config.heads, " heads do not divide a hidden size of ",
                  config.hidden_size);
  }
  config.head_dim = config.hidden_size / config.heads;
  config.max_positions = fields.size(key("max_position_embeddings", "n_positions"), 1024);
  config.norm_eps = fields.number("layer_norm_epsilon", 1e-5);
  config.activation = read_activation(fields, "activation_function", "gelu_new");
  config.tie_embeddings = fields.flag("tie_word_embeddings", true);
  config.scale_attention = fields.flag("scale_attn_weights", true);
  config.scale_attention_by_layer = fields.flag("scale_attn_by_inverse_layer_idx", false);
  return config;
}

void refuse_partial_rotary(const ConfigFields& fields) {
  if (fields.number("partial_rotary_factor", 1) != 1) {
    fields.reject("partial_rotary_factor", "rotating only part of a head is not supported");
  }
}

void read_llama3_scaling(const ConfigFields& fields, const ConfigFields& rope,
                         ModelConfig& config) {
  config.rope_low_freq_factor = rope.positive("low_freq_factor", required);
  config.rope_high_freq_factor = rope.positive("high_freq_factor", required);
  if (config.rope_high_freq_factor < config.rope_low_freq_factor) {
    rope.reject("high_freq_factor", "it cannot be below low_freq_factor");
  }
  const char* original = "original_max_position_embeddings";
  config.rope_original_max_positions =
      fields.size(original, rope.size(original, config.max_positions));
}

// Version 4 has rope_theta and rope_scaling; version 5 has rope_parameters, and reads both forms.
void read_rope(const ConfigFields& fields, ModelConfig& config) {
  refuse_partial_rotary(fields);
  config.rope_theta = fields.positive("rope_theta", 10000);
  config.rope_original_max_positions = config.max_positions;
  const char* key = fields.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!fields.is_set(key)) return;

  const ConfigFields rope = fields.nested(key);
  for (const Json& value : fields.at(key)) {
    if (value.is_object()) fields.reject(key, "settings for each layer type are not supported");
  }
  refuse_partial_rotary(rope);
  config.rope_theta = rope.positive("rope_theta", config.rope_theta);
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.string(type_key, "default");
  if (rope.string("type", type) != type) {
    rope.reject("type", "transformers 4 obeys it, but 5 obeys rope_type; remove one of them");
  }
  if (type == "default") return;
  if (type != "linear" && type != "llama3") {
    rope.reject(type_key, "the supported rotary scalings are default, linear and llama3");
  }
  config.rope_scaling = type == "linear" ? RopeScaling::linear : RopeScaling::llama3;
  config.rope_factor = rope.positive("factor", required);
  if (type == "llama3") read_llama3_scaling(fields, rope, config);
}

std::optional<std::int64_t> read_padding_id(const ConfigFields& fields, std::int64_t vocab_size) {
  if (!fields.has("pad_token_id")) return std::nullopt;
  const std::optional<std::int64_t> id = as_integer(fields.at("pad_token_id"));
  if (!id) fields.reject("pad_token_id", "it must be a whole number or null");
  if (*id < -vocab_size || *id >= vocab_size) return std::nullopt;  // No token can have this id.
  return *id < 0 ? *id + vocab_size : *id;                          // As in Python, -1 is the last.
}

void read_llama_heads(const ConfigFields& fields, ModelConfig& config) {
  config.heads = fields.size("num_attention_heads", 32);
  config.kv_heads = fields.size("num_key_value_heads", config.heads);
  if (config.heads % config.kv_heads != 0) {
    fields.reject("num_key_value_heads", "it must divide the ", config.heads, " attention heads");
  }
  if (!fields.has("head_dim") && config.hidden_size % config.heads != 0) {
    fields.reject("num_attention_heads", "without a head_dim, ", config.heads,
                  " heads must divide the hidden size of ", config.hidden_size);
  }
  config.head_dim =
      fields.size("head_dim", config.hidden_size / config.heads, max_config_size / config.heads);
  if (config.head_dim % 2 != 0) {
    fields.reject("head_dim", "rotary embeddings need an even head size, not ", config.head_dim);
  }
}

ModelConfig read_llama(const ConfigFields& fields) {
  ModelConfig config{.architecture = Architecture::llama};
  config.vocab_size = fields.size("vocab_size", 32000);
  config.hidden_size = fields.size("hidden_size", 4096);
  config.intermediate_size = fields.size("intermediate_size", 11008);
  config.layers = fields.size("num_hidden_layers", 32, max_layers);
  read_llama_heads(fields, config);
  config.max_positions = fields.size("max_position_embeddings", 2048);
  config.norm_eps = fields.number("rms_norm_eps", 1e-6);
  config.activation = read_activation(fields, "hidden_act", "silu");
  config.tie_embeddings = fields.flag("tie_word_embeddings", false);
  config.attention_bias = fields.flag("attention_bias", false);
  config.mlp_bias = fields.flag("mlp_bias", false);
  config.padding_id = read_padding_id(fields, config.vocab_size);
  read_rope(fields, config);
  return config;
}

// Keeps every count of elements or bytes that follows from a config far from overflow.
void refuse_oversized(const ModelConfig& config, std::string_view source) {
  const std::int64_t block = 4 * config.heads * config.head_dim + 3 * config.intermediate_size;
  const std::int64_t rows = config.layers * block + 2 * config.vocab_size + config.max_positions;
  if (rows > max_parameters / config.hidden_size) {
    refuse(source, ": describes a model beyond the limit of about ", max_parameters, " parameters");
  }
}

std::string to_save(Json json, Architecture architecture) {
  const bool gpt2 = architecture == Architecture::gpt2;
  json["model_type"] = gpt2 ? "gpt2" : "llama";
  json["architectures"] = Json::array({gpt2 ? "GPT2LMHeadModel" : "LlamaForCausalLM"});
  // transformers 5 would round the weights to the dtype that the config names.
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key)) json[key] = "float32";
  }
  for (const char* key : {"_name_or_path", "auto_map", "transformers_weights"}) json.erase(key);
  return json.dump(2) + "\n";
}

}  // namespace

ModelConfig parse_config(std::string_view json_text, std::string_view source_name) {
  check_json_limits(json_text, source_name);
  const Json json = parse_json(with_tagged_floats(json_text), source_name);
  if (!json.is_object()) refuse(source_name, ": is not a model's config, which is a JSON object");
  const ConfigFields fields(json, text(source_name, ": "));
  const Architecture architecture = read_architecture(fields);
  refuse_unsupported(fields);
  ModelConfig config = architecture == Architecture::gpt2 ? read_gpt2(fields) : read_llama(fields);
  refuse_oversized(config, source_name);
  config.initializer_range = fields.number("initializer_range", 0.02);
  config.weights_file = fields.string("transformers_weights", "");
  config.json = to_save(json, architecture);
  config.warnings = config_warnings(fields, config);
  return config;
}

ModelConfig read_config(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? path / "config.json" : path;
  const InputFile input(file);
  if (starts_like_safetensors(input)) {
    refuse(file.string(), ": holds tensors, not a config; pass the folder that holds both");
  }
  return parse_config(read_text(input), file.string());
}

}  // namespace goldshard
