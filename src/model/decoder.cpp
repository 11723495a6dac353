#include "model/decoder.hpp"

#include <algorithm>
#include <cmath>

#include "judge/ops/activations.hpp"

namespace goldshard::models {
namespace {

std::optional<std::int64_t> read_padding(const Config& config, std::int64_t vocabulary) {
  if (!config.has("pad_token_id")) return std::nullopt;
  const std::optional<std::int64_t> id = as_integer(config.at("pad_token_id"));
  if (!id) config.reject("pad_token_id", "it must be a whole number or null");
  // As in Python, -1 is the last.
  if (*id >= -vocabulary && *id < vocabulary) return *id < 0 ? *id + vocabulary : *id;
  config.warn_unloadable("pad_token_id", "be one of the ", vocabulary, " token ids");
  return std::nullopt;
}

Pieces read_queries(const Config& config, std::int64_t width, const char* head_dim) {
  if (!config.has(head_dim)) return read_heads(config, "num_attention_heads", width);
  const std::int64_t heads = config.size("num_attention_heads");
  return {heads, config.size(head_dim, {}, max_config_size / heads)};
}

Pieces read_keys(const Config& config, const Pieces& queries) {
  const std::int64_t heads = config.optional_size("num_key_value_heads").value_or(queries.count);
  if (queries.count % heads != 0)
    config.reject("num_key_value_heads", heads, " does not divide the ", queries.count,
                  " attention heads");
  return {heads, queries.width, queries.count / heads};
}

}  // namespace

Decoder::Decoder(const Config& config, const RopeKeys& rope, const char* activation_key)
    : table{config.size("vocab_size"), config.size("hidden_size")},
      embedding{read_padding(config, table[0])},
      is_tied(config.flag("tie_word_embeddings")),
      layers(config.size("num_hidden_layers", {}, max_layers)),
      rms{Norm::Kind::rms, config.number("rms_norm_eps")},
      queries(read_queries(config, table[1], rope.head_dim)),
      keys(read_keys(config, queries)),
      scores{1 / std::sqrt(static_cast<double>(queries.width)),
             read_rope(config, queries.width, rope)},
      middle{config.size("intermediate_size")},
      activation(read_activation(config, activation_key)),
      windows(layers) {}

std::vector<Value> Decoder::project(const Scope& attn, Value x) const {
  // Unlike a function's arguments, the elements of a list are evaluated in order.
  return {column(attn / "q_proj", x, {queries}, qkv_proj),
          column(attn / "k_proj", x, {keys}, qkv_proj),
          column(attn / "v_proj", x, {keys}, qkv_proj)};
}

std::vector<Value> Decoder::norm_heads(const Scope& attn, std::vector<Value> qkv, Form form) const {
  qkv[0] = head_norm(attn / "q_norm", qkv[0], rms, form);
  qkv[1] = head_norm(attn / "k_norm", qkv[1], rms, form);
  return qkv;
}

Value Decoder::attend(const Scope& attn, const std::vector<Value>& qkv, std::int64_t layer) const {
  Attention op = scores;
  op.window = windows[layer];
  return row(attn / "o_proj", attention(attn, qkv, op, sinks), o_proj);
}

Value Decoder::mlp(const Scope& scope, Value x) const {
  const Value gate = column(scope / "gate_proj", x, {middle}, mlp_proj);
  const Value up = column(scope / "up_proj", x, {middle}, mlp_proj);
  return row(scope / "down_proj", activate(activation, {gate, up}), mlp_proj);
}

Experts Decoder::read_experts(const Config& config, const char* count_key) const {
  return {config.size("num_experts_per_tok", {}, config.size(count_key)), activation};
}

Value Decoder::llama_block(const Scope& s, Value x, std::int64_t layer) const {
  const Scope attn = s / "self_attn";
  x = x + attend(attn, project(attn, norm(s / "input_layernorm", x, rms)), layer);
  return x + mlp(s / "mlp", norm(s / "post_attention_layernorm", x, rms));
}

Value Decoder::logits(const Scope& root, const Block& block) const {
  const Scope model = root / body;
  Value x = token_embedding(model / "embed_tokens", table, embedding, embedding_scale);
  x = blocks(model / "layers", scaled(x, input_scale), layers,
             block ? block : std::bind_front(&Decoder::llama_block, this));
  return output_layer(norm(model / "norm", x, rms), is_tied);
}

Activation read_activation(const Config& config, const char* key) {
  const std::string wanted = config.string(key);
  std::vector<std::string> known;
  for (const ActivationEntry& each : all_activations()) {
    if (std::count(each.config_names.begin(), each.config_names.end(), wanted) > 0)
      return {each.name};
    known.push_back(each.config_names.at(0));
  }
  config.reject(key, "the supported activations are ", listed(known, {}, known.size()));
}

Pieces read_heads(const Config& config, const char* key, std::int64_t width) {
  const std::int64_t heads = config.size(key);
  if (width % heads != 0)
    config.reject(key, heads, " heads do not divide a hidden size of ", width);
  return {heads, width / heads};
}

std::vector<bool> read_sliding(const Config& config,
                               const std::function<bool(std::int64_t)>& pattern) {
  const std::int64_t layers = config.size("num_hidden_layers", {}, max_layers);
  std::vector<bool> sliding;
  if (!config.has("layer_types")) {
    for (std::int64_t layer = 0; layer < layers; ++layer) sliding.push_back(pattern(layer));
    return sliding;
  }
  const Json& types = config.at("layer_types");
  if (!types.is_array() || std::ssize(types) != layers)
    config.reject("layer_types", "it must list ", layers, " layers");
  for (const Json& type : types) {
    if (type != "sliding_attention" && type != "full_attention")
      config.reject("layer_types", "the supported types are full_attention and sliding_attention");
    sliding.push_back(type == "sliding_attention");
  }
  return sliding;
}

std::vector<std::optional<std::int64_t>> read_windows(
    const Config& config, const std::function<bool(std::int64_t)>& pattern) {
  std::vector<std::optional<std::int64_t>> windows;
  for (const bool slides : read_sliding(config, pattern))
    windows.push_back(slides ? config.optional_size("sliding_window") : std::nullopt);
  return windows;
}

std::vector<std::optional<std::int64_t>> read_late_windows(const Config& config) {
  const std::int64_t first = config.count("max_window_layers");
  if (config.flag("use_sliding_window"))
    return read_windows(config, [=](std::int64_t layer) { return layer >= first; });
  const std::vector<bool> slides = read_sliding(config, [](std::int64_t) { return false; });
  if (std::find(slides.begin(), slides.end(), true) != slides.end())
    config.reject("layer_types", "sliding_attention needs use_sliding_window");
  return std::vector<std::optional<std::int64_t>>(slides.size());
}

void warn_unless_heads_divide(const Config& config) {
  const std::int64_t heads = config.size("num_attention_heads");
  if (config.size("hidden_size") % heads != 0)
    config.warn_unloadable("hidden_size", "be a multiple of the ", heads, " attention heads");
}

}  // namespace goldshard::models
