// Mixtral (Jiang et al. 2024): Mistral with a mixture of experts in place of each MLP.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": null,
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "hidden_act": "silu",
  "sliding_window": null, "tie_word_embeddings": false, "num_local_experts": 8,
  "num_experts_per_tok": 2, "router_jitter_noise": 0.0, "output_router_logits": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config, {.default_theta = 1e6});
  d.windows.assign(d.layers, config.optional_size("sliding_window"));  // Whatever layer_types says.
  const char* count = config.has("num_experts") ? "num_experts" : "num_local_experts";
  const Experts experts = d.read_experts(config, count);

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    x = x + d.attend(attn, d.project(attn, norm(s / "input_layernorm", x, d.rms)), layer);
    const Value h = norm(s / "post_attention_layernorm", x, d.rms);
    return x + mixture(s / "mlp", h, config.size(count), d.middle.count, experts);
  });
}

}  // namespace

extern const Architecture mixtral{
    .type = "mixtral", .class_name = "MixtralForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
