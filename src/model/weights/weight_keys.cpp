#include "model/weights/weight_keys.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/text.hpp"

namespace goldshard {
namespace {

using namespace std::string_view_literals;

// Left in keys, at any depth, by DistributedDataParallel, torch.compile, FSDP and checkpointing.
constexpr std::array wrappers{"module"sv, "_orig_mod"sv, "_fsdp_wrapped_module"sv,
                              "_checkpoint_wrapped_module"sv};

// Masks and tables that follow from the config. The dots matter: "c_attn.bias" is a parameter.
constexpr std::array buffers{".attn.bias"sv,   ".attention.bias"sv, ".masked_bias"sv,
                             ".causal_mask"sv, ".position_ids"sv,   "inv_freq"sv,
                             "cos_cached"sv,   "sin_cached"sv,      "._extra_state"sv};

// Mixtral's files have other words than its modules.
std::string_view in_memory(std::string_view word, const std::string& parent) {
  if (word == "block_sparse_moe") return "mlp";
  if (parent.find(".experts.") == std::string::npos) return word;
  return word == "w1" ? "gate_proj" : word == "w3" ? "up_proj" : word == "w2" ? "down_proj" : word;
}

std::string_view take_word(std::string_view& key) {
  const std::string_view word = key.substr(0, key.find('.'));
  key.remove_prefix(std::min(word.size() + 1, key.size()));
  return word;
}

}  // namespace

WeightKeys::WeightKeys(const ModelConfig& config) : config_(config) {
  const std::string& blocks = config.graph->block_prefix;
  base_ = blocks.substr(0, blocks.rfind('.', blocks.size() - 2));
  for (const graph::Weight& weight : config.graph->weights) {
    if (weight.name == graph::head_weight) continue;
    std::string_view name = std::string_view(weight.name).substr(base_.size() + 1);
    children_.emplace(take_word(name));
  }
}

KeyMeaning WeightKeys::read(std::string_view key) const {
  KeyMeaning meaning;  // The name is empty while the prefix lasts.
  while (!key.empty()) {
    const std::string_view word = take_word(key);
    if (std::find(wrappers.begin(), wrappers.end(), word) != wrappers.end()) continue;
    if (!meaning.name.empty()) {
      meaning.name += text('.', in_memory(word, meaning.name));
    } else if (word == "lm_head" || word == config_.stored_head) {
      meaning.name = "lm_head";
    } else if (children_.contains(word)) {
      meaning.name = text(base_, '.', word);
    } else if (word != base_ && word != "model" && word != "transformer" &&
               word != "language_model") {
      meaning.is_nested = true;
    }
  }
  return meaning;
}

bool WeightKeys::is_beyond(const std::string& name) const {
  const std::string& prefix = config_.graph->block_prefix;
  return config_.is_cut && name.starts_with(prefix) &&
         std::strtoll(&name[prefix.size()], nullptr, 10) >= config_.graph->layers();
}

KeyMeaning WeightKeys::meaning_of(std::string_view key) const {
  KeyMeaning meaning = read(key);
  // From before transformers 2.
  if (meaning.name == "lm_head.decoder.weight") meaning.name = graph::head_weight;
  const auto ends_name = [&](std::string_view suffix) { return meaning.name.ends_with(suffix); };
  if (is_beyond(meaning.name) || std::any_of(buffers.begin(), buffers.end(), ends_name)) return {};
  return meaning;
}

}  // namespace goldshard
