// gpt-oss (OpenAI 2025): Mixtral with attention sinks, a window in every other layer, biases
// throughout, and a clamped gate in its experts.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
  "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "hidden_act": "silu",
  "sliding_window": 128, "tie_word_embeddings": false, "num_local_experts": 128,
  "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702,
  "output_router_logits": false, "rope_parameters": {"rope_type": "yarn", "factor": 32.0,
  "truncate": false, "original_max_position_embeddings": 4096}})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config, {.default_theta = 150000});
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.windows = read_windows(config, [](std::int64_t layer) { return layer % 2 == 0; });
  d.sinks = Sinks::per_head;
  const char* count = config.has("num_experts") ? "num_experts" : "num_local_experts";
  Experts experts = d.read_experts(config, count);
  experts.scores = Experts::Scores::softmax_of_chosen;
  experts.is_narrow = experts.has_biases = experts.is_interleaved = true;
  experts.layout = WeightLayout::in_out;
  experts.clamp = GateClamp{config.positive("swiglu_limit"), config.positive("swiglu_alpha")};

  return d.logits(root, [&](const Scope& s, Value x, std::int64_t layer) {
    const Scope attn = s / "self_attn";
    x = x + d.attend(attn, d.project(attn, norm(s / "input_layernorm", x, d.rms)), layer);
    const Value h = norm(s / "post_attention_layernorm", x, d.rms);
    return x + mixture(s / "mlp", h, config.size(count), d.middle.count, experts, "router");
  });
}

}  // namespace

extern const Architecture gpt_oss{
    .type = "gpt_oss", .class_name = "GptOssForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
