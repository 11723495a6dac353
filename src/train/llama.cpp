// Llama (Touvron et al. 2023), with the names of transformers' LlamaForCausalLM.

#include <numbers>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/attention.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "train/blueprint.hpp"

namespace goldshard {
namespace {

Lookup embedding(Builder& build) {
  return build.token_embedding("model.embed_tokens");
}

Module self_attention(Builder& build, const std::string& name, std::int64_t layer) {
  const LinearForm form{.bias = build.config().attention_bias};
  const Entry enter = build.entry();
  const Column q_proj = build.column(name + ".q_proj", build.query_features(), form);
  const Column k_proj = build.column(name + ".k_proj", build.kv_features(), form);
  const Column v_proj = build.column(name + ".v_proj", build.kv_features(), form);
  const Attention attend = build.attention(name, layer);
  const Module o_proj = build.row(name + ".o_proj", build.query_features(), form);
  const Tensor frequencies = rotary_frequencies(build.config());
  return [=, head_dim = build.config().head_dim](const Pass& pass, const Variable& x) {
    const Entering input = enter(x);
    const std::int64_t first = pass.first_position;
    const Variable q = rotary(split_heads(q_proj(pass, input), head_dim), frequencies, {first});
    const Variable k = rotary(split_heads(k_proj(pass, input), head_dim), frequencies, {first});
    const Variable v = split_heads(v_proj(pass, input), head_dim);
    return o_proj(pass, attend(pass, q, k, v));
  };
}

Module mlp(Builder& build, const std::string& name) {
  const LinearForm form{.bias = build.config().mlp_bias};
  const Entry enter = build.entry();
  const Column gate_proj = build.column(name + ".gate_proj", build.mlp_features(), form);
  const Column up_proj = build.column(name + ".up_proj", build.mlp_features(), form);
  const Module down_proj = build.row(name + ".down_proj", build.mlp_features(), form);
  return [=, activation = build.config().activation](const Pass& pass, const Variable& x) {
    const Entering input = enter(x);
    const Variable gate = activate(activation, gate_proj(pass, input));
    return down_proj(pass, gate * up_proj(pass, input));
  };
}

Module block(Builder& build, const std::string& name, std::int64_t layer) {
  const Module self_attn = self_attention(build, name + ".self_attn", layer);
  const Module feed_forward = mlp(build, name + ".mlp");
  const Module input_norm = build.rms_norm(name + ".input_layernorm");
  const Module post_attention_norm = build.rms_norm(name + ".post_attention_layernorm");
  return [=](const Pass& pass, const Variable& x) {
    const Variable h = x + self_attn(pass, input_norm(pass, x));
    return h + feed_forward(pass, post_attention_norm(pass, h));
  };
}

Module final_norm(Builder& build) {
  return build.rms_norm("model.norm");
}

}  // namespace

Blueprint llama_blueprint() {
  return {"model.embed_tokens", "model.layers.", embedding, block, final_norm};
}

Tensor rotary_frequencies(const ModelConfig& config) {
  Tensor plain = rotary_frequencies(config.head_dim, config.rope_theta);
  if (config.rope_scaling == RopeScaling::none) return plain;
  Tensor slowed = plain / config.rope_factor;
  if (config.rope_scaling == RopeScaling::linear) return slowed;

  // Llama 3 slows the pairs that turn seldom within the original context, keeps those that turn
  // often, and blends in between.
  const Tensor turns =
      static_cast<double>(config.rope_original_max_positions) / (2 * std::numbers::pi / plain);
  const Tensor blend = (turns - config.rope_low_freq_factor) /
                       (config.rope_high_freq_factor - config.rope_low_freq_factor);
  const Tensor weight = minimum(maximum(blend, 0), 1);
  return (1 - weight) * slowed + weight * plain;
}

}  // namespace goldshard
