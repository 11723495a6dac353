// Llama (Touvron et al. 2023). Its block is Decoder's.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": null, "head_dim": null,
  "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "attention_bias": false, "mlp_bias": false, "tie_word_embeddings": false, "pretraining_tp": null})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.qkv_proj.bias = d.o_proj.bias = config.flag("attention_bias");
  d.mlp_proj.bias = config.flag("mlp_bias");
  warn_unless_heads_divide(config);
  if (config.number("initializer_range", 0) > 1)
    config.warn_unloadable("initializer_range", "be at most 1");
  return d.logits(root);
}

}  // namespace

extern const Architecture llama{.type = "llama",
                                .class_name = "LlamaForCausalLM",
                                .defaults = defaults,
                                .build = build,
                                .is_lenient = true};

}  // namespace goldshard::models
