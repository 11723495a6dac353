#include "model/config.hpp"

#include <array>

#include <doctest/doctest.h>
#include <goldshard/nn/attention.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/text.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

using namespace graph;

ModelConfig config_with(const std::string& type, const std::string& fields) {
  return parse_config(
      text(R"({"model_type": ")", type, fields.empty() ? "\"" : "\", ", fields, "}"), "c.json");
}

std::int64_t parameter_count(const ModelConfig& config) {
  std::int64_t count = 0;
  for (const Weight& weight : config.graph->weights) count += numel(weight.shape);
  return count;
}

template <class T>
std::vector<T> all_of(const ModelConfig& config) {
  std::vector<T> ops;
  for (const Call& call : config.graph->calls) {
    if (call.is<T>()) ops.push_back(std::get<T>(call.op));
  }
  return ops;
}

template <class T>
T first(const ModelConfig& config) {
  return all_of<T>(config).at(0);
}

Rope rope_of(const std::string& type, const std::string& fields) {
  return first<Attention>(config_with(type, fields)).rope.value();
}

Tensor llama_frequencies(const std::string& fields) {
  return rope_of("llama", fields).frequencies(false);
}

TEST_CASE("a config's defaults are GPT-2 small and Llama 7B") {
  const ModelConfig gpt2 = config_with("gpt2", R"("n_inner": null)");
  CHECK(parameter_count(gpt2) == 124'439'808);
  CHECK(first<Norm>(gpt2).eps == 1e-5);
  CHECK(first<Activation>(gpt2).name == "gelu_tanh");
  CHECK(all_of<Attention>(gpt2).back().scale == 0.125);

  const ModelConfig llama = config_with("llama", "");
  CHECK(parameter_count(llama) == 6'738'415'616);
  CHECK(first<Norm>(llama).eps == 1e-6);
  CHECK(same_bits(llama_frequencies(""), rotary_frequencies(128, 10000)));
  CHECK(first<Activation>(llama).name == "silu");
  CHECK_FALSE(first<TokenEmbedding>(llama).padding.has_value());
}

TEST_CASE("the other defaults are those of transformers' classes") {
  for (const auto& entry : std::map<std::string, std::int64_t>{
           {"deepseek_v3", 671'026'404'352 + 58 * 256},  // With its buffers.
           {"gemma2", 2'614'341'888},
           {"gemma3", 2'628'658'432},
           {"gemma3_text", 2'628'658'432},
           {"gpt_neox", 20'554'567'680},
           {"gpt_oss", 116'829'156'672},
           {"granite", 6'738'415'616},
           {"mistral", 7'241'732'096},
           {"olmo2", 6'888'624'128},
           {"phi3", 3'821'079'552},
           {"qwen2", 12'049'846'272},
           {"qwen3", 12'049'461'248},
       }) {
    CHECK_MESSAGE(parameter_count(config_with(entry.first, "")) == entry.second, entry.first);
  }
}

TEST_CASE("a null switches off a window, a cap or a padding id whose default is on") {
  const ModelConfig usual = config_with("gemma2", "");
  CHECK(first<Attention>(usual).window == 4096);
  CHECK(first<Attention>(usual).softcap == 50);
  CHECK(first<Softcap>(usual).cap == 30);
  CHECK(first<TokenEmbedding>(usual).padding == 0);
  const ModelConfig off = config_with("gemma2", R"("sliding_window": null, "pad_token_id": null,
      "attn_logit_softcapping": null, "final_logit_softcapping": null)");
  CHECK_FALSE(first<Attention>(off).window.has_value());
  CHECK_FALSE(first<Attention>(off).softcap.has_value());
  CHECK(all_of<Softcap>(off).empty());
  CHECK_FALSE(first<TokenEmbedding>(off).padding.has_value());
}

TEST_CASE("GPT-2's config takes the common names, and a class in place of a type") {
  const ModelConfig config = parse_config(
      R"({"architectures": ["GPT2Model"], "n_embd": 4, "hidden_size": 24.0, "num_hidden_layers": 3,
          "max_position_embeddings": 9, "scale_attn_weights": false, "pruned_heads": {},
          "activation_function": "gelu", "tie_word_embeddings": 0, "add_cross_attention": false})",
      "c.json");
  CHECK(config.graph->weight("transformer.h.2.mlp.c_fc.weight").shape == Shape{24, 96});
  CHECK(config.graph->layers() == 3);
  CHECK(config.graph->position_limit == 9);
  CHECK(first<Activation>(config).name == "gelu");
  CHECK(first<Attention>(config).scale == 1);
  CHECK_FALSE(config.graph->is_tied);
}

TEST_CASE("rope_theta is found wherever transformers 4 or 5 put it") {
  for (const std::string fields : {
           R"("rope_theta": 500000)",
           R"("rope_theta": 5e5, "rope_scaling": null)",
           R"("rope_theta": 5e5, "rope_scaling": {"type": "default"})",
           R"("rope_theta": 5e5, "rope_parameters": {"rope_type": "default"})",
           R"("rope_parameters": {"rope_type": "default", "rope_theta": 500000})",
           R"("rope_theta": 1, "rope_scaling": {}, "rope_parameters": {"rope_theta": 5e5})",
       }) {
    CAPTURE(fields);
    CHECK(llama_frequencies(fields + R"(, "head_dim": 4)").to_vector()[1] * 1000 ==
          doctest::Approx(1.41421));
  }
  CHECK(same_bits(llama_frequencies(R"("head_dim": 4, "rope_parameters": {})"),
                  Tensor({2}, {1, 0.01})));
}

TEST_CASE("rotary scaling is read under its old and new keys") {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    for (const char* type : {"type", "rope_type"}) {
      const std::string start =
          text(R"("head_dim": 4, ")", key, R"(": {"factor": 8, ")", type, "\": ");
      CHECK(same_bits(llama_frequencies(start + R"("linear"})"), Tensor({2}, {0.125, 0.01 / 8})));

      // The second pair turns 3.26 times in 2,048 positions, and so keeps 42% of its speed.
      const std::string llama3 = start + R"("llama3", "low_freq_factor": 2, "high_freq_factor": 5)";
      CHECK(llama_frequencies(llama3 + "}").to_vector()[1] * 100 ==
            doctest::Approx(0.42 + 0.58 / 8).epsilon(1e-3));
      CHECK(same_bits(llama_frequencies(llama3 + R"(, "original_max_position_embeddings": 7})"),
                      Tensor({2}, {0.125, 0.01 / 8})));
    }
  }
}

TEST_CASE("an explicit head_dim shapes the projections") {
  const std::string sizes = R"("hidden_size": 8, "num_attention_heads": 2)";
  const auto shape = [&](const char* more, const char* module) {
    return config_with("llama", sizes + more)
        .graph->weight(text("model.layers.0.self_attn.", module, ".weight"))
        .shape;
  };
  CHECK(shape("", "q_proj") == Shape{8, 8});
  CHECK(shape(R"(, "head_dim": null)", "q_proj") == Shape{8, 8});
  CHECK(shape(R"(, "head_dim": 6)", "q_proj") == Shape{12, 8});
  CHECK(shape(R"(, "head_dim": 6)", "o_proj") == Shape{8, 12});
  CHECK(llama_frequencies(sizes + R"(, "head_dim": 6)").shape() == Shape{3});
}

TEST_CASE("a null flag is false, as it is to transformers 4") {
  const ModelConfig config =
      config_with("gpt2", R"("tie_word_embeddings": null, "scale_attn_weights": null)");
  CHECK_FALSE(config.graph->is_tied);
  CHECK(first<Attention>(config).scale == 1);
}

TEST_CASE("a config may hold Python's Infinity, and name GPT-2 as gpt-sw3") {
  const ModelConfig config = config_with("gpt-sw3", R"("best_loss": Infinity)");
  CHECK(config.json == config_with("gpt2", R"("best_loss": {"__float__": "Infinity"})").json);
}

TEST_CASE("an embedding has a padding id only where transformers gives it one") {
  const auto padding = [](const char* type, const char* fields) {
    return first<TokenEmbedding>(config_with(type, fields)).padding;
  };
  CHECK(padding("llama", R"("pad_token_id": 0)") == 0);
  CHECK(padding("llama", R"("pad_token_id": -1)") == 31999);
  CHECK_FALSE(padding("llama", R"("pad_token_id": 32000)").has_value());
  CHECK_FALSE(padding("gpt2", R"("pad_token_id": 0)").has_value());
}

TEST_CASE("what a config asks for in vain is refused by name") {
  const std::vector<std::array<std::string, 3>> cases{
      {"mamba", "", R"(model_type is "mamba")"},
      {"llava", R"("text_config": {})", "save its language model"},
      {"gemma3", R"("text_config": {"head_dim": 0})", "text_config.head_dim is 0"},
      {"gemma3", R"("text_config": {"model_type": "llama"})", "text_config.model_type"},
      {"gemma3", R"("text_config": {"final_logit_softcapping": 30})", "only in gemma3_text"},
      {"gemma3", R"("text_config": {"tie_word_embeddings": false})", "make the two equal"},
      {"gemma3", R"("text_config": [1])", "must be an object"},
      {"gemma3", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"gpt_oss", R"("quantization_config": {"quant_method": "mxfp4"})", "mxfp4"},
      {"deepseek_v3", R"("quantization_config": {"quant_method": "fp8"})", "fp8"},
      {"deepseek_v3", R"("scoring_func": "softmax")", "scoring_func"},
      {"deepseek_v3", R"("topk_method": "greedy")", "topk_method"},
      {"deepseek_v3", R"("moe_layer_freq": 2)", "moe_layer_freq"},
      {"deepseek_v3", R"("n_group": 7)", "n_group is 7"},
      {"deepseek_v3", R"("n_group": 256)", "two or more"},
      {"deepseek_v3", R"("topk_group": 9)", "topk_group is 9"},
      {"deepseek_v3", R"("n_group": 128, "topk_group": 3)", "only 6 experts"},
      {"deepseek_v3", R"("num_key_value_heads": 8)", "num_key_value_heads"},
      {"deepseek_v3", R"("head_dim": 128)", "head_dim is 128"},
      {"deepseek_v3", R"("qk_rope_head_dim": 7)", "qk_rope_head_dim is 7"},
      {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 8})", "name it rope_type"},
      {"gemma3_text", R"("rope_scaling": {"factor": 8}, "rope_parameters": {"full_attention": {}})",
       "not both"},
      {"gpt_neox", R"("head_dim": 64)", "head_dim"},
      {"mistral", R"("num_attention_heads": 4)", "8 does not divide"},
      {"qwen2", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "use_sliding_window"},
      {"olmo2", R"("sliding_window": 8)", "sliding_window"},
      {"gpt_neox", R"("attention_chunk_size": 8)", "attention_chunk_size"},
      {"gpt_neox", R"("rotary_pct": 0.1)", "rotary_pct"},
      {"qwen2", R"("layer_types": ["full_attention"])", "32 layers"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "layer_types"},
      {"gemma2", R"("attn_logit_softcapping": 0)", "attn_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"mistral", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"phi3", R"("num_hidden_layers": 1, "sliding_window": 4, "layer_types": ["full_attention"])",
       "layer_types"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
      {"gpt2", R"("pruned_heads": {"0": [1]})", "pruned_heads"},
      {"gpt2", R"("activation_function": "mish")", R"(activation_function is "mish")"},
      {"gpt2", R"("n_head": 7)", "n_head is 7"},
      {"gpt2", R"("n_layer": 0)", "n_layer is 0"},
      {"gpt2", R"("n_layer": 4097)", "from 1 to 4096"},
      {"gpt2", R"("n_embd": "768")", "n_embd"},
      {"gpt2", R"("n_embd": 50331648)", "parameters"},
      {"gpt2", R"("layer_norm_epsilon": -1)", "layer_norm_epsilon"},
      {"gpt2", R"("tie_word_embeddings": "false")", "tie_word_embeddings"},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"gpt2", R"("layer_norm_epsilon": NaN)", "layer_norm_epsilon"},
      {"gpt2", R"("vocab_size": 268435457)", "from 1 to 268435456"},
      {"llama", R"("quantization": {"bits": 4})", "quantized"},
      {"llama", R"("per_layer_config": {"1": {"rms_norm_eps": 1}})", "per_layer_config"},
      {"llama", R"("configuration_files": ["config.4.0.0.json"])", "configuration_files"},
      {"llama", R"("is_causal": false)", "is_causal"},
      {"llama", R"("rope_scaling": {"type": "linear", "rope_type": "default"})", "remove one"},
      {"llama", R"("num_key_value_heads": 5)", "num_key_value_heads"},
      {"llama", R"("num_attention_heads": 7)", "num_attention_heads"},
      {"llama", R"("head_dim": 5)", "even"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_theta": 0)", "rope_theta"},
      {"llama", R"("rope_scaling": "linear")", "must be an object"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
      {"llama", R"("rope_parameters": {"rope_type": "longrope"})", "short_factor"},
      {"llama", R"("rope_parameters": {"full_attention": {}})", "layer type"},
      {"llama", R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
  };
  for (const auto& bad : cases) {
    check_refused([&] { config_with(bad[0], bad[1]); }, {"c.json: ", bad[2]});
  }
}

TEST_CASE("the config to save keeps other keys, and names f32 and the class") {
  CHECK(config_with("llama", R"("torch_dtype": "bfloat16", "_name_or_path": "/a", "x": 1)").json ==
        "{\n  \"architectures\": [\n    \"LlamaForCausalLM\"\n  ],\n  \"model_type\": \"llama\",\n"
        "  \"torch_dtype\": \"float32\",\n  \"x\": 1\n}\n");
}

TEST_CASE("read_config takes a file or its folder, as Windows saves it") {
  const ScratchFolder folder;
  check_refused([&] { (void)read_config(folder.path()); }, {"config.json: ", "No such file"});
  folder.write("config.json", "\xef\xbb\xbf{\r\n\t\"model_type\": \"gpt2\"\r\n}\r\n");
  CHECK(read_config(folder.path()).json == config_with("gpt2", "").json);
  CHECK(read_config(folder / "config.json").graph->layers() == 12);
  check_refused([] { (void)read_config("fixtures/models/gpt2/model.safetensors"); },
                {"the folder"});
}

TEST_CASE("a mutated config is refused, or saves as the same model") {
  std::mt19937 random(1);
  for (const std::string name : {"gpt2-variant", "llama3", "gemma3_text", "phi3-longrope"}) {
    const std::string clean = contents_of("fixtures/models/" + name + "/config.json");
    int accepted = 0;
    for (int trial = 0; trial < 1500; ++trial) {
      ModelConfig config;
      try {
        config = parse_config(mutated(clean, random), "c.json");
      } catch (const InputError& error) {
        CHECK(std::string_view(error.what()).starts_with("c.json: "));
        continue;
      }
      CHECK(parameter_count(parse_config(config.json, "saved")) == parameter_count(config));
      ++accepted;
    }
    CHECK(accepted > 10);
  }
}

}  // namespace
}  // namespace goldshard::test
