// Phi-3 and Phi-4 (Abdin et al. 2024): Llama with fused projections, a window, and partial rotary.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": null, "max_position_embeddings": 4096,
  "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "hidden_act": "silu",
  "pad_token_id": 32000, "sliding_window": null, "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config, {.default_share = 1, .has_old_longrope = true});
  d.windows = read_windows(config, [](std::int64_t) { return true; });
  if (d.windows != std::vector(d.layers, config.optional_size("sliding_window")))
    config.reject("layer_types", "this architecture has its window in every layer");

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    Value y = norm(s / "input_layernorm", x, d.rms);
    y = d.attend(attn, parts(column(attn / "qkv_proj", y, {d.queries, d.keys, d.keys})), layer);
    x = x + dropout(s / "resid_attn_dropout", y);

    const Scope mlp = s / "mlp";
    y = norm(s / "post_attention_layernorm", x, d.rms);
    y = activate(d.activation, parts(column(mlp / "gate_up_proj", y, {d.middle, d.middle})));
    return x + dropout(s / "resid_mlp_dropout", row(mlp / "down_proj", y));
  });
}

}  // namespace

extern const Architecture phi3{
    .type = "phi3", .class_name = "Phi3ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
