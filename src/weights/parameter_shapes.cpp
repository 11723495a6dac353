#include "core/text.hpp"
#include "weights/weight_files.hpp"

namespace goldshard {
namespace {

using Shapes = std::vector<std::pair<std::string, Shape>>;

// GPT-2's linear layers are stored as [in, out].
Shapes gpt2_shapes(const ModelConfig& config) {
  const std::int64_t hidden = config.hidden_size;
  Shapes shapes{{"transformer.wte.weight", {config.vocab_size, hidden}},
                {"transformer.wpe.weight", {config.max_positions, hidden}}};
  const auto add = [&](const std::string& module, const Shape& weight) {
    shapes.emplace_back(module + ".weight", weight);
    shapes.emplace_back(module + ".bias", Shape{weight.back()});
  };
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string block = text("transformer.h.", layer, ".");
    add(block + "ln_1", {hidden});
    add(block + "attn.c_attn", {hidden, 3 * hidden});
    add(block + "attn.c_proj", {hidden, hidden});
    add(block + "ln_2", {hidden});
    add(block + "mlp.c_fc", {hidden, config.intermediate_size});
    add(block + "mlp.c_proj", {config.intermediate_size, hidden});
  }
  add("transformer.ln_f", {hidden});
  return shapes;
}

// Llama's are stored as [out, in].
Shapes llama_shapes(const ModelConfig& config) {
  const std::int64_t hidden = config.hidden_size;
  const std::int64_t queries = config.heads * config.head_dim;
  const std::int64_t keys = config.kv_heads * config.head_dim;
  Shapes shapes{{"model.embed_tokens.weight", {config.vocab_size, hidden}}};
  const auto add = [&](const std::string& module, const Shape& weight, bool has_bias = false) {
    shapes.emplace_back(module + ".weight", weight);
    if (has_bias) shapes.emplace_back(module + ".bias", Shape{weight.front()});
  };
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string block = text("model.layers.", layer, ".");
    add(block + "self_attn.q_proj", {queries, hidden}, config.attention_bias);
    add(block + "self_attn.k_proj", {keys, hidden}, config.attention_bias);
    add(block + "self_attn.v_proj", {keys, hidden}, config.attention_bias);
    add(block + "self_attn.o_proj", {hidden, queries}, config.attention_bias);
    add(block + "mlp.gate_proj", {config.intermediate_size, hidden}, config.mlp_bias);
    add(block + "mlp.up_proj", {config.intermediate_size, hidden}, config.mlp_bias);
    add(block + "mlp.down_proj", {hidden, config.intermediate_size}, config.mlp_bias);
    add(block + "input_layernorm", {hidden});
    add(block + "post_attention_layernorm", {hidden});
  }
  add("model.norm", {hidden});
  return shapes;
}

}  // namespace

Shapes parameter_shapes(const ModelConfig& config) {
  Shapes shapes =
      config.architecture == Architecture::gpt2 ? gpt2_shapes(config) : llama_shapes(config);
  if (!config.tie_embeddings) {
    shapes.emplace_back("lm_head.weight", Shape{config.vocab_size, config.hidden_size});
  }
  return shapes;
}

}  // namespace goldshard
