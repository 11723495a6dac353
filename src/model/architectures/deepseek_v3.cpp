// DeepSeek-V3 (DeepSeek-AI 2024): latent attention, and after the first layers a mixture whose
// router takes sigmoids and chooses within groups, beside experts that every token uses.

#include <cmath>

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
  "num_attention_heads": 128, "num_key_value_heads": 128, "attention_bias": false,
  "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "rope_interleave": true, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6,
  "hidden_act": "silu", "tie_word_embeddings": false, "first_k_dense_replace": 3,
  "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "n_group": 8,
  "topk_group": 4, "num_experts_per_tok": 8, "norm_topk_prob": true, "routed_scaling_factor": 2.5})";

Experts read_router(const Config& config, const Decoder& d, const char* count) {
  // DeepSeek's own code obeys these, and transformers does not.
  const Json fixed{{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}, {"moe_layer_freq", 1}};
  for (const auto& only : fixed.items()) {
    if (config.has(only.key()) && config.at(only.key()) != only.value())
      config.reject(only.key(), "only ", only.value().dump(), " is supported");
  }
  Experts experts = d.read_experts(config, count);
  experts.scores = Experts::Scores::sigmoid;
  experts.normalizes = config.flag("norm_topk_prob");
  experts.scale = config.positive("routed_scaling_factor");
  const std::int64_t all = config.size(count);
  const std::int64_t groups = config.size("n_group");
  if (all % groups != 0 || all / groups < 2)
    config.reject("n_group", "it must cut the ", all, " experts into equal groups of two or more");
  experts.groups = {groups, config.size("topk_group", {}, groups)};
  if (const std::int64_t open = all / groups * experts.groups.kept; experts.per_token > open)
    config.reject("num_experts_per_tok", "the groups that are kept have only ", open, " experts");
  return experts;
}

// The queries, each head's own keys, the values, and the keys that all heads share.
std::vector<Value> project(const Config& config, const Decoder& d, const Scope& attn, Value x) {
  const Norm rms{Norm::Kind::rms, 1e-6};  // Whatever rms_norm_eps says.
  const std::int64_t heads = d.queries.count;
  const std::int64_t most = max_config_size / heads;
  const Shape kv{config.size("qk_nope_head_dim", {}, most), config.size("v_head_dim", {}, most)};
  const std::optional<std::int64_t> q_rank = config.optional_size("q_lora_rank");
  Value q = x;
  if (q_rank)
    q = norm(attn / "q_a_layernorm", replicated(attn / "q_a_proj", x, {*q_rank}, d.o_proj.bias),
             rms);
  q = column(attn / (q_rank ? "q_b_proj" : "q_proj"), q, {{heads, kv[0] + d.queries.width}});

  const Shape widths{config.size("kv_lora_rank"), d.queries.width};
  const auto latent = parts(replicated(attn / "kv_a_proj_with_mqa", x, widths, d.o_proj.bias));
  const Value normed = norm(attn / "kv_a_layernorm", latent[0], rms);
  const auto own =
      interleaved_parts(column(attn / "kv_b_proj", normed, {{heads, kv[0] + kv[1]}}), kv);
  return {q, own[0], own[1], latent[1]};
}

Value build(const Config& config, const Scope& root) {
  Decoder d(config, {.head_dim = "qk_rope_head_dim"});
  if (d.keys.sharers != 1)
    config.reject("num_key_value_heads", "latent attention has one for each query head");
  if (config.size("head_dim", d.queries.width) != d.queries.width)
    config.reject("head_dim", "here it must equal qk_rope_head_dim");
  d.o_proj.bias = config.flag("attention_bias");
  if (config.flag("rope_interleave")) d.scores.rope.value().pairs = RotaryPairs::interleaved;
  d.scores.scale =
      read_score_gain(config) / std::sqrt(config.size("qk_nope_head_dim") + d.queries.width);

  const char* count = config.has("num_local_experts") ? "num_local_experts" : "n_routed_experts";
  const Experts experts = read_router(config, d, count);
  const std::int64_t width = config.size("moe_intermediate_size");
  Decoder shared = d;
  shared.middle = {width * config.size("n_shared_experts", {}, max_config_size / width)};

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    x = x + d.attend(attn, project(config, d, attn, norm(s / "input_layernorm", x, d.rms)), layer);
    const Value h = norm(s / "post_attention_layernorm", x, d.rms);
    if (layer < config.count("first_k_dense_replace")) return x + d.mlp(s / "mlp", h);
    const Value routed = mixture(s / "mlp", h, config.size(count), width, experts);
    return x + (routed + shared.mlp(s / "mlp" / "shared_experts", h));
  });
}

}  // namespace

extern const Architecture deepseek_v3{.type = "deepseek_v3",
                                      .class_name = "DeepseekV3ForCausalLM",
                                      .defaults = defaults,
                                      .build = build};

}  // namespace goldshard::models
