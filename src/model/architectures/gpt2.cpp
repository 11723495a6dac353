// GPT-2 (Radford et al. 2019): learned positions, layer norms, and weights stored as [in, out].

#include <cmath>

#include "model/decoder.hpp"

namespace goldshard::models {
namespace {

constexpr std::string_view defaults = R"({
  "vocab_size": 50257, "n_embd": 768, "n_inner": null, "n_layer": 12, "n_head": 12,
  "n_positions": 1024, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
  "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false, "tie_word_embeddings": true,
  "reorder_and_upcast_attn": false, "add_cross_attention": false, "hidden_size": null,
  "num_hidden_layers": null, "num_attention_heads": null, "max_position_embeddings": null})";

Value build(const Config& config, const Scope& root) {
  // transformers takes the common names too, and lets them win.
  const auto key = [&](const char* common, const char* own) {
    return config.has(common) ? common : own;
  };
  const std::int64_t width = config.size(key("hidden_size", "n_embd"));
  const std::int64_t layers = config.size(key("num_hidden_layers", "n_layer"), {}, max_layers);
  const std::int64_t positions = config.size(key("max_position_embeddings", "n_positions"));
  const Pieces heads = read_heads(config, key("num_attention_heads", "n_head"), width);
  const Pieces middle{config.size("n_inner", 4 * width)};
  const Norm ln{Norm::Kind::layer, config.number("layer_norm_epsilon")};
  const Activation activation = read_activation(config, "activation_function");
  const LinearForm conv1d{.bias = true, .layout = WeightLayout::in_out};

  const auto block = [&](const Scope& s, Value x, std::int64_t layer) {
    Attention scores{.scale = 1};
    if (config.flag("scale_attn_weights")) scores.scale /= std::sqrt(heads.width);
    if (config.flag("scale_attn_by_inverse_layer_idx"))
      scores.scale /= static_cast<double>(layer + 1);

    const Scope attn = s / "attn";
    Value y = column(attn / "c_attn", norm(s / "ln_1", x, ln), {heads, heads, heads}, conv1d);
    y = attention(attn / "attn_dropout", parts(y), scores);
    x = x + dropout(attn / "resid_dropout", row(attn / "c_proj", y, conv1d));

    const Scope mlp = s / "mlp";
    y = activate(activation, {column(mlp / "c_fc", norm(s / "ln_2", x, ln), {middle}, conv1d)});
    return x + dropout(mlp / "dropout", row(mlp / "c_proj", y, conv1d));
  };

  const Scope model = root / "transformer";
  Value x = token_embedding(model / "wte", {config.size("vocab_size"), width});
  x = dropout(model / "drop", x + position_embedding(model / "wpe", {positions, width}));
  x = blocks(model / "h", x, layers, block);
  return output_layer(norm(model / "ln_f", x, ln), config.flag("tie_word_embeddings"));
}

}  // namespace

extern const Architecture gpt2{.type = "gpt2",
                               .class_name = "GPT2LMHeadModel",
                               .defaults = defaults,
                               .build = build,
                               .is_lenient = true,
                               .embeds_token_types = true};

}  // namespace goldshard::models
