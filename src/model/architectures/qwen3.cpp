// Qwen3 (Yang et al. 2025): Qwen2 with a norm over each head of q and k in place of the biases.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "attention_bias": false,
  "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
  "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.windows = read_late_windows(config);

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    const auto qkv = d.project(attn, norm(s / "input_layernorm", x, d.rms));
    x = x + d.attend(attn, d.norm_heads(attn, qkv, Form::by_head), layer);
    return x + d.mlp(s / "mlp", norm(s / "post_attention_layernorm", x, d.rms));
  });
}

}  // namespace

extern const Architecture qwen3{
    .type = "qwen3", .class_name = "Qwen3ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
