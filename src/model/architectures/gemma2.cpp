// Gemma 2 (Gemma Team 2024): a norm on each side of each branch, soft caps, and a window in every
// other layer.

#include <cmath>

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
  "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "pad_token_id": 0,
  "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
  "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "tie_word_embeddings": true})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config, {}, "hidden_activation");
  d.embedding_scale = {std::sqrt(d.table[1]), true};
  d.rms.kind = Norm::Kind::offset_rms;
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.scores.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar"));
  d.scores.softcap = config.optional_positive("attn_logit_softcapping");
  d.windows = read_windows(config, [](std::int64_t layer) { return layer % 2 == 0; });
  warn_unless_heads_divide(config);

  const auto block = [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    Value y = d.attend(attn, d.project(attn, norm(s / "input_layernorm", x, d.rms)), layer);
    x = x + norm(s / "post_attention_layernorm", y, d.rms);
    y = d.mlp(s / "mlp", norm(s / "pre_feedforward_layernorm", x, d.rms));
    return x + norm(s / "post_feedforward_layernorm", y, d.rms);
  };
  return softcap(d.logits(root, block), config.optional_positive("final_logit_softcapping"));
}

}  // namespace

extern const Architecture gemma2{
    .type = "gemma2", .class_name = "Gemma2ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
