// Qwen2 and 2.5 (Yang et al. 2024): Llama with biases on q, k and v, and windows in late layers.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 32,
  "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
  "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.qkv_proj.bias = true;
  d.windows = read_late_windows(config);
  return d.logits(root);
}

}  // namespace

extern const Architecture qwen2{
    .type = "qwen2", .class_name = "Qwen2ForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
