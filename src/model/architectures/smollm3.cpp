// SmolLM3 (Bakouch et al. 2025): Llama in which some layers have no rotary embedding. Those may
// have a window.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
  "num_attention_heads": 16, "num_key_value_heads": 4, "attention_bias": false, "mlp_bias": false,
  "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "pad_token_id": 128004, "use_sliding_window": false, "sliding_window": null, "layer_types": null,
  "no_rope_layers": null, "no_rope_layer_interval": 4, "tie_word_embeddings": true})";

/// Despite its name, `no_rope_layers` has a 1 for a layer with rotary. It may be longer than
/// needed.
bool has_rope(const Config& config, std::int64_t layer) {
  if (!config.has("no_rope_layers"))
    return (layer + 1) % config.size("no_rope_layer_interval") != 0;
  const Json& list = config.at("no_rope_layers");
  const auto index = static_cast<std::size_t>(layer);
  if (!list.is_array() || index >= list.size() || !list[index].is_number_integer())
    config.reject("no_rope_layers", "it must have an integer for each layer");
  return list[index] != 0;
}

Value build(const Config& config, const Scope& root) {
  Decoder d(config, {.default_theta = 2e6});
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.mlp_proj.bias = config.flag("mlp_bias");
  const bool slides = config.flag("use_sliding_window") && config.has("sliding_window");
  d.windows =
      read_windows(config, [&](std::int64_t layer) { return slides && !has_rope(config, layer); });

  Decoder without_rope = d;
  without_rope.scores.rope.reset();
  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    return (has_rope(config, layer) ? d : without_rope).llama_block(s, x, layer);
  });
}

}  // namespace

extern const Architecture smollm3{
    .type = "smollm3", .class_name = "SmolLM3ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
