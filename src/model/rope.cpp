#include "model/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <goldshard/nn/attention.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/elementary.hpp"

// docs/numerics.md has each sequence. Scalars are f64, and tensors f32.
namespace goldshard::models {
namespace {

constexpr double turn = 2 * std::numbers::pi;

// What the types of scaling start from.
struct Plain {
  std::int64_t rotated;
  double theta;
  // The context that the model was first trained on, and the present one.
  double original;
  double longest;

  [[nodiscard]] Tensor frequencies() const { return rotary_frequencies(rotated, theta); }

  [[nodiscard]] Tensor blended(double factor, const Tensor& kept) const {
    const Tensor weight = minimum(maximum(kept, 0), 1);
    return (1 - weight) * (frequencies() / factor) + weight * frequencies();
  }
};

// Slows the pairs that turn seldom within the original context, keeps those that turn often, and
// blends in between.
Rope llama3(const Config& rope, const Plain& plain) {
  const double factor = rope.positive("factor");
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high < low) rope.reject("high_freq_factor", "it cannot be below low_freq_factor");
  return {[=](bool) {
    const Tensor turns = plain.original / (turn / plain.frequencies());
    return plain.blended(factor, (turns - low) / (high - low));
  }};
}

double yarn_gain(double factor, double mscale) {
  return factor > 1 ? 0.1 * mscale * portable_log(factor) + 1 : 1;
}

// The same idea, with a blend that is linear in a pair's index (Peng et al. 2023).
Rope yarn(const Config& rope, const Plain& plain) {
  const double factor = rope.positive("factor", plain.longest / plain.original);
  if (plain.theta == 1) rope.reject("rope_theta", "yarn needs a base other than 1");
  const auto features = static_cast<double>(plain.rotated);
  const auto pair_that_turns = [&](const char* key, double fallback) {
    const double turns = rope.is_set(key) ? rope.positive(key) : fallback;
    return features * portable_log(plain.original / (turns * turn)) /
           (2 * portable_log(plain.theta));
  };
  double low = pair_that_turns("beta_fast", 32);
  double high = pair_that_turns("beta_slow", 1);
  if (rope.flag("truncate", true)) low = std::floor(low), high = std::ceil(high);
  low = std::max(low, 0.0);
  high = std::min(high, features - 1);
  if (low == high) high += 0.001;

  const auto gain = [&](double x) { return yarn_gain(factor, x); };
  const double scale = rope.is_set("mscale") && rope.is_set("mscale_all_dim")
                           ? gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
                           : gain(1);
  const auto frequencies = [=](bool) {
    return plain.blended(factor, 1 - (arange(plain.rotated / 2, DType::f32) - low) / (high - low));
  };
  return {frequencies, rope.number("attention_factor", scale)};
}

// A factor for each pair, from one of two lists (Ding et al. 2024).
Rope longrope(const Config& rope, const Plain& plain) {
  const double factor = rope.positive("factor", plain.longest / plain.original);
  if (plain.original == 1) rope.reject("original_max_position_embeddings", "it must be above 1");
  const double scale =
      factor > 1 ? std::sqrt(1 + portable_log(factor) / portable_log(plain.original)) : 1;
  const auto list = [&](const char* key) {
    return Tensor({plain.rotated / 2}, rope.numbers(key, plain.rotated / 2, 1e-38));
  };
  const auto frequencies = [plain, if_short = list("short_factor"),
                            if_long = list("long_factor")](bool is_long) {
    return plain.frequencies() / (is_long ? if_long : if_short);
  };
  return {frequencies, rope.number("attention_factor", scale), std::llround(plain.original)};
}

Config settings_of(const Config& config, const std::string& layer_type) {
  // rope_scaling never concerns layers with a window.
  const bool is_old = config.is_set("rope_scaling") && layer_type != "sliding_attention";
  const char* key = is_old ? "rope_scaling" : "rope_parameters";
  Config rope = config.nested(key);
  if (!config.is_set(key)) return rope;
  if (is_old && !layer_type.empty()) {  // transformers 5 lays it over other settings.
    if (config.is_set("rope_parameters"))
      config.reject(key, "give it or rope_parameters, not both");
    if (rope.has("type") && !rope.has("rope_type"))
      rope.reject("type", "transformers 4 obeys it, but 5 does not here; name it rope_type");
  }
  const Json& object = config.at(key);
  const bool is_by_type =
      std::any_of(object.begin(), object.end(), [](const Json& x) { return x.is_object(); });
  if (is_by_type && layer_type.empty())
    config.reject(key, "settings for each layer type are not supported");
  if (!is_by_type && !is_old && !layer_type.empty())
    config.reject(key, "it must hold an object for each layer type");
  return is_by_type ? rope.nested(layer_type) : rope;
}

std::int64_t rotated_features(const Config& config, const Config& rope, std::int64_t head_dim,
                              const RopeKeys& keys) {
  const char* inner = "partial_rotary_factor";
  const Config& source = rope.has(inner) ? rope : config;
  const char* key = rope.has(inner) ? inner : keys.share;
  const double share = source.number(key, keys.default_share.value_or(1));
  if (share != 1 && !keys.default_share)
    source.reject(key, "rotating only part of a head is not supported in this architecture");
  if (share > 1) source.reject(key, "it must be at most 1");
  const auto rotated = static_cast<std::int64_t>(static_cast<double>(head_dim) * share);
  if (rotated % 2 != 0) {
    source.reject(share == 1 ? keys.head_dim : key,
                  "rotary embeddings need an even number of features to turn, not ", rotated);
  }
  return rotated;
}

std::string type_of(const Config& rope, const char* key, const RopeKeys& keys) {
  const std::string type = rope.string(key, "default");
  return keys.has_old_longrope && (type == "su" || type == "yarn") ? "longrope" : type;
}

}  // namespace

std::optional<Rope> read_rope(const Config& config, std::int64_t head_dim, const RopeKeys& keys) {
  const Config rope = settings_of(config, keys.layer_type);
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = type_of(rope, type_key, keys);
  if (rope.has("type") && type_of(rope, "type", keys) != type)
    rope.reject("type", "transformers 4 obeys it, but 5 obeys rope_type; remove one of them");

  const double theta = config.positive(keys.theta, keys.default_theta);
  Plain plain{rotated_features(config, rope, head_dim, keys), rope.positive("rope_theta", theta)};
  if (plain.rotated == 0) return std::nullopt;
  if (type == "default") return Rope{[=](bool) { return plain.frequencies(); }};
  if (type == "linear")
    return Rope{[=, by = rope.positive("factor")](bool) { return plain.frequencies() / by; }};

  const char* original = "original_max_position_embeddings";
  const std::int64_t longest = config.size("max_position_embeddings");
  const std::int64_t own = rope.size(original, longest);
  plain.original = static_cast<double>(keys.layer_type.empty() ? config.size(original, own) : own);
  plain.longest = static_cast<double>(longest);
  if (type == "llama3") return llama3(rope, plain);
  if (type == "yarn") return yarn(rope, plain);
  if (type == "longrope") return longrope(rope, plain);
  rope.reject(type_key,
              "the supported rotary scalings are default, linear, llama3, yarn and longrope");
}

double read_score_gain(const Config& config) {
  const Config rope = settings_of(config, "");
  const std::string type = rope.string("rope_type", rope.string("type", "default"));
  if (type == "default" || !rope.is_set("mscale_all_dim")) return 1;
  const double gain = yarn_gain(rope.positive("factor"), rope.number("mscale_all_dim"));
  return gain * gain;
}

}  // namespace goldshard::models
