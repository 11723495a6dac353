#include "weights/model_source.hpp"

#include <filesystem>
#include <memory>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>

#include "core/text.hpp"
#include "weights/weight_folder.hpp"

namespace goldshard {
namespace {

// Eight heads and three layers split unevenly over most rank counts, and two kv heads must be
// shared. Widths are multiples of 64, so that the models can be quantized.
constexpr std::string_view tiny_llama = R"({
  "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 256,
  "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 8,
  "num_key_value_heads": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5,
  "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": false,
  "initializer_range": 0.08
})";

constexpr std::string_view tiny_gpt2 = R"({
  "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": 256, "n_embd": 64,
  "n_layer": 3, "n_head": 8, "n_positions": 256, "bos_token_id": 0, "eos_token_id": 0,
  "initializer_range": 0.08
})";

}  // namespace

ModelSource with_random_weights(const ModelConfig& config, std::uint64_t seed) {
  return {config,
          [seed, spread = config.initializer_range](const std::string& name, const Slice& part) {
            const Tensor noise = normal(part, {.seed = seed, .name = name});
            const bool is_gain = noise.ndim() == 1 && name.ends_with(".weight");
            return is_gain ? 1 + 0.1 * noise : spread * noise;
          }};
}

ModelSource open_model(const std::string& model, std::uint64_t seed) {
  if (model == "tiny-llama") return with_random_weights(parse_config(tiny_llama, model), seed);
  if (model == "tiny-gpt2") return with_random_weights(parse_config(tiny_gpt2, model), seed);
  std::error_code error;
  if (!std::filesystem::exists(model, error)) {
    refuse("there is no model \"", model,
           "\": it must be tiny-llama, tiny-gpt2, or the path of a Hugging Face folder or a "
           "config.json");
  }
  if (!std::filesystem::is_directory(model, error)) {
    return with_random_weights(read_config(model), seed);
  }
  const std::filesystem::path folder = snapshot_of(model);
  const ModelConfig config = read_config(folder);
  return {config,
          [files = std::make_shared<const WeightFiles>(folder, config)](
              const std::string& name, const Slice& part) { return files->read(name, part); }};
}

}  // namespace goldshard
