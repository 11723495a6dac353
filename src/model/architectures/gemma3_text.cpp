// Gemma 3's language model (Gemma Team 2025): Gemma 2 with norms on q and k in place of attention's
// cap, which transformers never applies, and other rotary frequencies in the layers with a window.

#include <cmath>

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "pad_token_id": 0,
  "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
  "sliding_window_pattern": 6, "tie_word_embeddings": true})";

Value text_model(const Config& config, const Scope& root, const char* body) {
  Decoder d(config, {.default_theta = 1e6, .layer_type = "full_attention"}, "hidden_activation");
  d.body = body;
  d.embedding_scale = {std::sqrt(d.table[1]), true};
  d.rms.kind = Norm::Kind::offset_rms;
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.scores.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar"));
  const std::int64_t period = config.size("sliding_window_pattern");
  const auto pattern = [=](std::int64_t layer) { return (layer + 1) % period != 0; };
  const std::vector<bool> slides = read_sliding(config, pattern);
  d.windows = read_windows(config, pattern);
  Decoder local = d;
  local.scores.rope =
      read_rope(config, d.queries.width,
                {.theta = "rope_local_base_freq", .layer_type = "sliding_attention"});
  warn_unless_heads_divide(config);

  const auto block = [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    const auto qkv = d.project(attn, norm(s / "input_layernorm", x, d.rms));
    Value y =
        (slides[layer] ? local : d).attend(attn, d.norm_heads(attn, qkv, Form::heads_first), layer);
    x = x + norm(s / "post_attention_layernorm", y, d.rms);
    y = d.mlp(s / "mlp", norm(s / "pre_feedforward_layernorm", x, d.rms));
    return x + norm(s / "post_feedforward_layernorm", y, d.rms);
  };
  return softcap(d.logits(root, block), config.optional_positive("final_logit_softcapping"));
}

Value build(const Config& config, const Scope& root) {
  return text_model(config, root, "model");
}

// Beside a vision tower, which text does not reach.
Value build_within(const Config& config, const Scope& root) {
  if (config.has("final_logit_softcapping"))
    config.reject("final_logit_softcapping", "transformers applies it only in gemma3_text");
  return text_model(config, root, "model.language_model");
}

}  // namespace

extern const Architecture gemma3{.type = "gemma3",
                                 .class_name = "Gemma3ForConditionalGeneration",
                                 .defaults = defaults,
                                 .build = build_within,
                                 .text_type = "gemma3_text"};
extern const Architecture gemma3_text{
    .type = "gemma3_text", .class_name = "Gemma3ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
