// Granite (IBM 2024): Llama with constant factors on the embedding, the attention scores, both
// branches of a block and the logits.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": null, "attention_bias": false,
  "mlp_bias": false, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
  "logits_scaling": 1.0, "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.mlp_proj.bias = config.flag("mlp_bias");
  d.input_scale = {config.number("embedding_multiplier")};
  d.scores.scale = config.number("attention_multiplier");
  const Scale residual{config.number("residual_multiplier")};

  const Value logits = d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    const auto qkv = d.project(attn, norm(s / "input_layernorm", x, d.rms));
    x = x + scaled(d.attend(attn, qkv, layer), residual);
    return x + scaled(d.mlp(s / "mlp", norm(s / "post_attention_layernorm", x, d.rms)), residual);
  });
  return scaled(logits, {1 / config.positive("logits_scaling")});
}

}  // namespace

extern const Architecture granite{
    .type = "granite", .class_name = "GraniteForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
