#include "models/config.hpp"

#include <array>

#include <doctest/doctest.h>
#include <goldshard/testing/same_bits.hpp>

#include "core/text.hpp"
#include "support/files.hpp"
#include "train/blueprint.hpp"
#include "weights/weight_files.hpp"

namespace goldshard::test {
namespace {

ModelConfig config_with(const std::string& type, const std::string& fields) {
  return parse_config(
      text(R"({"model_type": ")", type, fields.empty() ? "\"" : "\", ", fields, "}"), "c.json");
}

std::int64_t parameter_count(const ModelConfig& config) {
  std::int64_t count = 0;
  for (const auto& [name, shape] : parameter_shapes(config)) count += numel(shape);
  return count;
}

TEST_CASE("a config's defaults are GPT-2 small and Llama 7B") {
  const ModelConfig gpt2 = config_with("gpt2", R"("n_inner": null)");
  CHECK(parameter_count(gpt2) == 124'439'808);
  CHECK(gpt2.head_dim == 64);
  CHECK(gpt2.norm_eps == 1e-5);
  CHECK(gpt2.activation == Activation::gelu_tanh);
  CHECK((gpt2.scale_attention && !gpt2.scale_attention_by_layer));

  const ModelConfig llama = config_with("llama", "");
  CHECK(parameter_count(llama) == 6'738'415'616);
  CHECK(llama.norm_eps == 1e-6);
  CHECK(llama.rope_theta == 10000);
  CHECK(llama.activation == Activation::silu);
  CHECK_FALSE(llama.padding_id.has_value());
}

TEST_CASE("GPT-2's config takes the common names, and a class in place of a type") {
  const ModelConfig config = parse_config(
      R"({"architectures": ["GPT2Model"], "n_embd": 4, "hidden_size": 24.0, "num_hidden_layers": 3,
          "max_position_embeddings": 9, "scale_attn_weights": false, "pruned_heads": {},
          "activation_function": "gelu", "tie_word_embeddings": 0, "add_cross_attention": false})",
      "c.json");
  CHECK(Shape{config.hidden_size, config.intermediate_size, config.layers, config.max_positions} ==
        Shape{24, 96, 3, 9});
  CHECK(config.activation == Activation::gelu_erf);
  CHECK_FALSE(config.scale_attention);
  CHECK_FALSE(config.tie_embeddings);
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
    const ModelConfig config = config_with("llama", fields + R"(, "head_dim": 4)");
    CHECK((config.rope_theta == 500000 && config.rope_scaling == RopeScaling::none));
    CHECK(rotary_frequencies(config).to_vector()[1] * 1000 == doctest::Approx(1.41421));
  }
  const ModelConfig without = config_with("llama", R"("head_dim": 4, "rope_parameters": {})");
  CHECK(same_bits(rotary_frequencies(without), Tensor({2}, {1, 0.01})));
}

TEST_CASE("rotary scaling is read under its old and new keys") {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    for (const char* type : {"type", "rope_type"}) {
      const std::string start = text('"', key, R"(": {"factor": 8, ")", type, "\": ");
      const ModelConfig linear = config_with("llama", start + R"("linear"})");
      CHECK((linear.rope_scaling == RopeScaling::linear && linear.rope_factor == 8));

      const std::string llama3 = start + R"("llama3", "low_freq_factor": 2, "high_freq_factor": 5)";
      const ModelConfig config = config_with("llama", llama3 + "}");
      CHECK(config.rope_scaling == RopeScaling::llama3);
      CHECK((config.rope_low_freq_factor == 2 && config.rope_high_freq_factor == 5));
      CHECK(config.rope_original_max_positions == 2048);
      CHECK(config_with("llama", llama3 + R"(, "original_max_position_embeddings": 7})")
                .rope_original_max_positions == 7);
    }
  }
}

TEST_CASE("an explicit head_dim shapes the projections") {
  const std::string sizes = R"("hidden_size": 8, "num_attention_heads": 2)";
  CHECK(config_with("llama", sizes).head_dim == 4);
  CHECK(config_with("llama", sizes + R"(, "head_dim": null)").head_dim == 4);
  const auto shapes = parameter_shapes(config_with("llama", sizes + R"(, "head_dim": 6)"));
  const std::map<std::string, Shape> named(shapes.begin(), shapes.end());
  CHECK(named.at("model.layers.0.self_attn.q_proj.weight") == Shape{12, 8});
  CHECK(named.at("model.layers.0.self_attn.o_proj.weight") == Shape{8, 12});
  CHECK(rotary_frequencies(config_with("llama", sizes + R"(, "head_dim": 6)")).shape() == Shape{3});
}

TEST_CASE("a null flag is false, as it is to transformers 4") {
  const ModelConfig config =
      config_with("gpt2", R"("tie_word_embeddings": null, "scale_attn_weights": null)");
  CHECK_FALSE(config.tie_embeddings);
  CHECK_FALSE(config.scale_attention);
}

TEST_CASE("a config may hold Python's Infinity, and name GPT-2 as gpt-sw3") {
  const ModelConfig config = config_with("gpt-sw3", R"("best_loss": Infinity)");
  CHECK(config.json == config_with("gpt2", R"("best_loss": {"__float__": "Infinity"})").json);
}

TEST_CASE("only Llama's embedding has a padding id") {
  CHECK(config_with("llama", R"("pad_token_id": 0)").padding_id == 0);
  CHECK(config_with("llama", R"("pad_token_id": -1)").padding_id == 31999);
  CHECK_FALSE(config_with("llama", R"("pad_token_id": 32000)").padding_id.has_value());
  CHECK_FALSE(config_with("gpt2", R"("pad_token_id": 0)").padding_id.has_value());
}

TEST_CASE("what a config asks for in vain is refused by name") {
  const std::vector<std::array<std::string, 3>> cases{
      {"mistral", "", R"(model_type is "mistral")"},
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
      {"llama", R"("rope_parameters": {"rope_type": "yarn"})", "yarn"},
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
  CHECK(read_config(folder / "config.json").layers == 12);
  check_refused([] { (void)read_config("fixtures/models/gpt2/model.safetensors"); },
                {"the folder"});
}

TEST_CASE("a mutated config is refused, or saves as the same model") {
  std::mt19937 random(1);
  for (const std::string name : {"gpt2-variant", "llama3"}) {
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
