// GPT-2 (Radford et al. 2019), with the names of transformers' GPT2LMHeadModel.

#include <goldshard/autodiff/ops.hpp>

#include "train/blueprint.hpp"

namespace goldshard {
namespace {

constexpr LinearForm conv1d{.bias = true, .layout = WeightLayout::in_out};

Lookup embedding(Builder& build) {
  const Lookup wte = build.token_embedding("transformer.wte");
  const Lookup wpe = build.position_embedding("transformer.wpe");
  return [=](const Pass& pass) {
    const Variable tokens = wte(pass);
    return pass.dropout("transformer.drop", tokens + wpe(pass));
  };
}

// Queries, keys and values come from one weight, and a rank holds its heads of each in turn.
Features fused_three_times(const Features& one) {
  Features fused{3 * one.total, {}};
  for (const std::int64_t start : {std::int64_t{0}, one.total, 2 * one.total}) {
    fused.held.push_back({start + one.held[0].begin, start + one.held[0].end});
  }
  return fused;
}

Module self_attention(Builder& build, const std::string& name, std::int64_t layer) {
  const Entry enter = build.entry();
  const Column c_attn =
      build.column(name + ".c_attn", fused_three_times(build.query_features()), conv1d);
  const Attention attend = build.attention(name + ".attn_dropout", layer);
  const Module c_proj = build.row(name + ".c_proj", build.query_features(), conv1d);
  return [=, head_dim = build.config().head_dim](const Pass& pass, const Variable& x) {
    const Variable qkv = split_heads(c_attn(pass, enter(x)), head_dim);  // [B, T, 3·heads, D]
    const std::int64_t heads = qkv.shape()[2] / 3;
    const Variable q = slice(qkv, 2, {0, heads});
    const Variable k = slice(qkv, 2, {heads, 2 * heads});
    const Variable v = slice(qkv, 2, {2 * heads, 3 * heads});
    return pass.dropout(name + ".resid_dropout", c_proj(pass, attend(pass, q, k, v)));
  };
}

Module mlp(Builder& build, const std::string& name) {
  const Entry enter = build.entry();
  const Column c_fc = build.column(name + ".c_fc", build.mlp_features(), conv1d);
  const Module c_proj = build.row(name + ".c_proj", build.mlp_features(), conv1d);
  return [=, activation = build.config().activation](const Pass& pass, const Variable& x) {
    return pass.dropout(name + ".dropout",
                        c_proj(pass, activate(activation, c_fc(pass, enter(x)))));
  };
}

Module block(Builder& build, const std::string& name, std::int64_t layer) {
  const Module ln_1 = build.layer_norm(name + ".ln_1");
  const Module attn = self_attention(build, name + ".attn", layer);
  const Module ln_2 = build.layer_norm(name + ".ln_2");
  const Module feed_forward = mlp(build, name + ".mlp");
  return [=](const Pass& pass, const Variable& x) {
    const Variable h = x + attn(pass, ln_1(pass, x));
    return h + feed_forward(pass, ln_2(pass, h));
  };
}

Module final_norm(Builder& build) {
  return build.layer_norm("transformer.ln_f");
}

}  // namespace

Blueprint gpt2_blueprint() {
  return {"transformer.wte", "transformer.h.", embedding, block, final_norm};
}

}  // namespace goldshard
