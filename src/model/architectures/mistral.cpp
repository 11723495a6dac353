// Mistral (Jiang et al. 2023): Llama with a sliding window.

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": null,
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "hidden_act": "silu",
  "sliding_window": 4096, "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  Decoder d(config);
  d.windows = read_windows(config, [](std::int64_t) { return true; });
  return d.logits(root);
}

}  // namespace

extern const Architecture mistral{
    .type = "mistral", .class_name = "MistralForCausalLM", .defaults = defaults, .build = build};

}  // namespace goldshard::models
