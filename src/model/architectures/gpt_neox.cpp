// GPT-NeoX and Pythia (Black et al. 2022): attention and the MLP side by side, layer norms, and
// partial rotary.

#include <cmath>

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 44,
  "num_attention_heads": 64, "max_position_embeddings": 2048, "layer_norm_eps": 1e-5,
  "hidden_act": "gelu", "attention_bias": true, "use_parallel_residual": true,
  "tie_word_embeddings": false})";

Value build(const Config& config, const Scope& root) {
  const Shape table{config.size("vocab_size"), config.size("hidden_size")};
  const Pieces heads = read_heads(config, "num_attention_heads", table[1]);
  if (config.size("head_dim", heads.width) != heads.width)
    config.reject("head_dim", "the heads of this architecture have ", heads.width, " features");
  const Pieces middle{config.size("intermediate_size")};
  const Norm ln{Norm::Kind::layer, config.number("layer_norm_eps")};
  const Activation activation = read_activation(config, "hidden_act");
  const LinearForm form{.bias = config.flag("attention_bias")};
  const RopeKeys rope{.theta = "rotary_emb_base", .share = "rotary_pct", .default_share = 0.25};
  const Attention scores{1 / std::sqrt(heads.width), read_rope(config, heads.width, rope)};
  const bool is_parallel = config.flag("use_parallel_residual");

  const auto block = [&](const Scope& s, Value x, std::int64_t) {
    const Scope attn = s / "attention";
    Value a = norm(s / "input_layernorm", x, ln);
    a = column(attn / "query_key_value", a, {{heads.count, 3 * heads.width}}, form);
    a = row(attn / "dense", attention(attn, interleaved_parts(a, Shape(3, heads.width)), scores),
            form);
    a = dropout(s / "post_attention_dropout", a);
    if (!is_parallel) x = a + x;

    const Scope mlp = s / "mlp";
    Value m = norm(s / "post_attention_layernorm", x, ln);
    m = activate(activation, {column(mlp / "dense_h_to_4h", m, {middle}, {.bias = true})});
    m = dropout(s / "post_mlp_dropout", row(mlp / "dense_4h_to_h", m, {.bias = true}));
    return (is_parallel ? m + a : m) + x;
  };

  const Scope model = root / "gpt_neox";
  Value x = dropout(model / "emb_dropout", token_embedding(model / "embed_in", table));
  x = blocks(model / "layers", x, config.size("num_hidden_layers", {}, max_layers), block);
  return output_layer(norm(model / "final_layer_norm", x, ln), config.flag("tie_word_embeddings"));
}

}  // namespace

extern const Architecture gpt_neox{.type = "gpt_neox",
                                   .class_name = "GPTNeoXForCausalLM",
                                   .defaults = defaults,
                                   .build = build,
                                   .stored_head = "embed_out"};

}  // namespace goldshard::models
