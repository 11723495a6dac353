// OLMo 2 (Team OLMo 2024): norms follow each branch, and those of q and k span all heads.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": null, "max_position_embeddings": 2048,
  "rms_norm_eps": 1e-5, "hidden_act": "silu", "attention_bias": false, "pad_token_id": 1,
  "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    std::vector<Value> qkv = d.project(attn, x);
    qkv[0] = norm(attn / "q_norm", qkv[0], d.rms);
    qkv[1] = norm(attn / "k_norm", qkv[1], d.rms);
    x = x + norm(s / "post_attention_layernorm", d.attend(attn, qkv, layer), d.rms);
    return x + norm(s / "post_feedforward_layernorm", d.mlp(s / "mlp", x), d.rms);
  });
}

}  // namespace

extern const Architecture olmo2{
    .type = "olmo2", .class_name = "Olmo2ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
