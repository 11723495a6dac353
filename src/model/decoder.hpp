#pragma once

#include "model/architecture.hpp"
#include "model/rope.hpp"

namespace goldshard::models {

/// What Llama and its relatives share, under transformers' usual keys and module names. An
/// architecture changes the fields in which it differs, and writes its block with the functions.
struct Decoder {
  explicit Decoder(const Config& config, const RopeKeys& rope = {},
                   const char* activation_key = "hidden_act");

  /// The module that holds all but lm_head.
  std::string body = "model";
  Shape table;  // [vocab_size, hidden_size]
  TokenEmbedding embedding;
  /// Factors on the embedding: within its module, whose traced output has it, and after that.
  Scale embedding_scale = {1};
  Scale input_scale = {1};
  bool is_tied;
  std::int64_t layers;
  Norm rms;
  Pieces queries;
  Pieces keys;  // And values.
  Attention scores;
  Sinks sinks = Sinks::none;
  Pieces middle;  // Of the MLP.
  Activation activation;
  LinearForm qkv_proj = {};
  LinearForm o_proj = {};
  LinearForm mlp_proj = {};
  /// For each layer.
  std::vector<std::optional<std::int64_t>> windows;

  /// q_proj, k_proj and v_proj.
  [[nodiscard]] std::vector<Value> project(const Scope& attn, Value x) const;
  /// Passes q and k through q_norm and k_norm, head by head.
  [[nodiscard]] std::vector<Value> norm_heads(const Scope& attn, std::vector<Value> qkv,
                                              Form form) const;
  /// Attention with the layer's window, and o_proj.
  [[nodiscard]] Value attend(const Scope& attn, const std::vector<Value>& qkv,
                             std::int64_t layer) const;
  /// gate_proj, up_proj and down_proj.
  [[nodiscard]] Value mlp(const Scope& scope, Value x) const;

  /// `num_experts_per_tok` of as many experts as `count_key` says.
  [[nodiscard]] Experts read_experts(const Config& config, const char* count_key) const;
  /// A block with a norm before attention and before the MLP.
  [[nodiscard]] Value llama_block(const Scope& s, Value x, std::int64_t layer) const;

  /// The body's embed_tokens, layers and norm, and lm_head. By default the blocks are Llama's.
  [[nodiscard]] Value logits(const Scope& root, const Block& block = {}) const;
};

[[nodiscard]] Activation read_activation(const Config& config, const char* key);

/// Heads of size `width` / their number.
[[nodiscard]] Pieces read_heads(const Config& config, const char* key, std::int64_t width);

/// Whether each layer's attention is of the sliding type: as `layer_types` says, or else `pattern`.
[[nodiscard]] std::vector<bool> read_sliding(const Config& config,
                                             const std::function<bool(std::int64_t)>& pattern);
/// `sliding_window` for those layers.
[[nodiscard]] std::vector<std::optional<std::int64_t>> read_windows(
    const Config& config, const std::function<bool(std::int64_t)>& pattern);
/// With `use_sliding_window`, from layer `max_window_layers` on.
[[nodiscard]] std::vector<std::optional<std::int64_t>> read_late_windows(const Config& config);

/// Some of transformers' configs demand this even if they have a `head_dim`.
void warn_unless_heads_divide(const Config& config);

}  // namespace goldshard::models
