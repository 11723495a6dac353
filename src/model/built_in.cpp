#include "model/config.hpp"

namespace goldshard {

// Eight heads and three layers split unevenly over most rank counts, and two kv heads must be
// shared. Widths are multiples of 64, so that the models can be quantized.
std::optional<std::string_view> built_in_config(std::string_view name) {
  constexpr std::string_view tiny_llama = R"({
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 256,
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5,
    "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": false,
    "initializer_range": 0.08})";
  constexpr std::string_view tiny_gpt2 = R"({
    "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": 256, "n_embd": 64,
    "n_layer": 3, "n_head": 8, "n_positions": 256, "bos_token_id": 0, "eos_token_id": 0,
    "initializer_range": 0.08})";
  constexpr std::string_view tiny_moe = R"({
    "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "vocab_size": 256,
    "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 2, "max_position_embeddings": 2048, "num_local_experts": 8,
    "num_experts_per_tok": 2, "initializer_range": 0.08})";
  if (name == "tiny-moe") return tiny_moe;
  if (name == "tiny-llama") return tiny_llama;
  if (name == "tiny-gpt2") return tiny_gpt2;
  return std::nullopt;
}

}  // namespace goldshard
