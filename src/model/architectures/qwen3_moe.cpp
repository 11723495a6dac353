// Qwen3-MoE (Yang et al. 2025): Qwen3 with a mixture of experts in place of some or all MLPs.

#include <algorithm>

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
  "num_attention_heads": 32, "num_key_value_heads": 4, "attention_bias": false,
  "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "use_sliding_window": false, "sliding_window": 4096, "tie_word_embeddings": false,
  "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
  "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null,
  "output_router_logits": false})";

bool has_experts(const Config& config, std::int64_t layer) {
  const Json plain = config.has("mlp_only_layers") ? config.at("mlp_only_layers") : Json::array();
  const auto is_number = [](const Json& each) { return as_integer(each).has_value(); };
  if (!plain.is_array() || !std::all_of(plain.begin(), plain.end(), is_number))
    config.reject("mlp_only_layers", "it must list the numbers of layers");
  return std::find(plain.begin(), plain.end(), layer) == plain.end() &&
         (layer + 1) % config.size("decoder_sparse_step") == 0;
}

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  if (config.flag("use_sliding_window"))
    d.windows.assign(d.layers, config.optional_size("sliding_window"));
  const char* count = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  Experts experts = d.read_experts(config, count);
  experts.normalizes = config.flag("norm_topk_prob");
  experts.is_narrow = true;

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    const auto qkv = d.project(attn, norm(s / "input_layernorm", x, d.rms));
    x = x + d.attend(attn, d.norm_heads(attn, qkv, Form::by_head), layer);
    const Value h = norm(s / "post_attention_layernorm", x, d.rms);
    if (!has_experts(config, layer)) return x + d.mlp(s / "mlp", h);
    return x +
           mixture(s / "mlp", h, config.size(count), config.size("moe_intermediate_size"), experts);
  });
}

}  // namespace

extern const Architecture qwen3_moe{
    .type = "qwen3_moe", .class_name = "Qwen3MoeForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
