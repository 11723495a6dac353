#include "model/weights/weight_files.hpp"

#include <doctest/doctest.h>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/text.hpp"
#include "io/json.hpp"
#include "model/weights/model_folder.hpp"
#include "model/weights/model_source.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, Tensor>;

constexpr const char* index_name = "model.safetensors.index.json";

// A fixture's weights, to be changed and saved again in other ways.
struct Checkpoint {
  explicit Checkpoint(const fs::path& fixture)
      : config(read_config("fixtures/models" / fixture)),
        clean(read_safetensors("fixtures/models" / fixture / "model.safetensors")),
        stored(clean) {}

  void replace_in_keys(const std::string& from, const std::string& to) {
    Tensors renamed;
    for (const auto& [key, tensor] : stored) {
      const std::size_t at = key.find(from);
      renamed[at == std::string::npos ? key : std::string(key).replace(at, from.size(), to)] =
          tensor;
    }
    stored = renamed;
  }

  void configure(const char* key, const Json& value) {
    Json json = Json::parse(config.json);
    json[key] = value;
    config = parse_config(json.dump(), "config.json");
  }

  Checkpoint& save() {
    write_safetensors(folder / "model.safetensors", stored);
    return *this;
  }

  // `first_key` goes to the file "one", and the rest to "two".
  void save_indexed(const std::string& first_key) {
    std::string places;
    for (const auto& [key, tensor] : stored) {
      places +=
          text(places.empty() ? "\"" : ",\"", key, key == first_key ? R"(":"one")" : R"(":"two")");
    }
    folder.write(index_name, R"({"weight_map": {)" + places + "}}");
    Tensors rest = stored;
    rest.erase(first_key);
    write_safetensors(folder / "one", {{first_key, stored.at(first_key)}});
    write_safetensors(folder / "two", rest);
  }

  void check_loads_clean() const {
    const WeightFiles files(folder.path(), config);
    for (const auto& [name, weight] : clean) {
      CHECK(same_bits(files.read(name, Slice(weight.shape())), weight));
    }
  }

  void check_refusal(const std::vector<std::string>& fragments) const {
    check_refused([&] { const WeightFiles files(folder.path(), config); }, fragments);
  }

  ScratchFolder folder;
  ModelConfig config;
  Tensors clean;
  Tensors stored;
};

TEST_CASE("a graph has the weights that transformers has gradients for") {
  for (const auto& entry : fs::directory_iterator("fixtures/models")) {
    const ModelConfig config = read_config(entry.path());
    const SafetensorsReader expected(entry.path() / "expected.safetensors");
    std::vector<std::string> gradients = expected.names();
    std::erase_if(gradients, [](const std::string& name) { return !name.ends_with(".grad"); });
    std::vector<graph::Weight> trained = config.graph->weights;
    std::erase_if(trained, [](const graph::Weight& weight) { return weight.is_buffer; });
    CHECK(trained.size() == gradients.size());
    const WeightFiles files(entry.path(), config);
    for (const auto& weight : trained) {
      CHECK(files.read(weight.name, Slice(weight.shape)).shape() ==
            expected.shape(weight.name + ".grad"));
    }
  }
}

TEST_CASE("a rank reads its part of a fused weight, as it is stored") {
  Checkpoint gpt2("gpt2");
  const WeightFiles files("fixtures/models/gpt2", gpt2.config);
  const std::string name = "transformer.h.1.attn.c_attn.weight";
  const Slice part = Slice({18, 54}).with(1, {{3, 9}, {21, 27}, {39, 45}});
  CHECK(same_bits(files.read(name, part), slice(gpt2.clean.at(name), part)));
  check_refused([&] { (void)files.read(name, Slice({54, 18})); }, {name, "[18, 54]"});
  check_refused([&] { (void)files.read("lm_head.weight", part); }, {"lm_head.weight"});
}

TEST_CASE("weights load under any prefix and inside any wrapper") {
  const std::vector<std::pair<std::string, std::string>> renamings{
      {"", "module."},
      {"", "_orig_mod."},
      {"", "module._orig_mod."},
      {"", "_orig_mod.module."},
      {"", "model._orig_mod."},
      {"", "base_model.model."},
      {"", "policy."},
      {"model.", ""},
      {"transformer.", ""},
      {"model.", "model._orig_mod."},
      {".1.", ".1._checkpoint_wrapped_module."}};
  for (const char* fixture : {"gpt2-variant", "llama-biased"}) {
    for (const auto& [from, to] : renamings) {
      Checkpoint checkpoint(fixture);
      checkpoint.replace_in_keys(from, to);
      checkpoint.save().check_loads_clean();
    }
  }
}

TEST_CASE("leftover buffers and other heads are passed over") {
  Checkpoint gpt2("gpt2");
  gpt2.stored["transformer.h.0.attn.bias"] = ones({1, 1, 4, 4}, DType::boolean);
  gpt2.stored["transformer.h.0.attn.masked_bias"] = full({}, -1e4);
  gpt2.stored["score.weight"] = ones({2, 18});
  gpt2.save().check_loads_clean();
  gpt2.replace_in_keys("transformer.", "");
  gpt2.save().check_loads_clean();

  Checkpoint llama("llama");
  llama.stored["model.layers.0.self_attn.rotary_emb.inv_freq"] = ones({2});
  llama.stored["model.rotary_emb.inv_freq"] = ones({2});
  llama.save().check_loads_clean();
}

TEST_CASE("a module beside the language model is passed over, whatever is in it") {
  Checkpoint llama("llama");
  llama.stored["value_head.layers.0.weight"] = ones({2, 24});
  llama.stored["value_head.norm.weight"] = ones({24});
  for (const auto& [name, weight] : llama.clean)
    llama.stored["ema." + name] = zeros(weight.shape());
  llama.save().check_loads_clean();
  llama.replace_in_keys("", "policy.");  // Now nothing says which is the model.
  llama.save().check_refusal({"both mean"});
}

TEST_CASE("each weight may be stored in its own float dtype") {
  Checkpoint llama("llama");
  for (int i = 0; auto& [name, weight] : llama.stored) {
    weight = cast(weight, static_cast<DType>(i++ % 4));
    llama.clean[name] = cast(weight, DType::f32);
  }
  llama.save().check_loads_clean();
}

TEST_CASE("a tied weight may be stored under either name, or equally under both") {
  Checkpoint llama("llama");
  const std::string embedding = "model.embed_tokens.weight";
  llama.stored["lm_head.weight"] = cast(llama.clean[embedding], DType::f64);
  SUBCASE("both") {
    llama.save().check_loads_clean();
  }
  SUBCASE("both, and the head under its oldest name") {
    llama.replace_in_keys("lm_head.", "lm_head.decoder.");
    llama.save().check_loads_clean();
  }
  SUBCASE("the head alone") {
    llama.stored.erase(embedding);
    llama.save().check_loads_clean();
  }
  SUBCASE("an index lists both, but one was dropped as a duplicate") {
    for (const std::string& dropped : {embedding, std::string("lm_head.weight")}) {
      llama.save_indexed(dropped);
      write_safetensors(llama.folder / "one", {});
      llama.check_loads_clean();
    }
  }
  SUBCASE("they differ") {
    llama.stored["lm_head.weight"] = ones({37, 24});
    llama.save().check_refusal({"lm_head.weight", "differs", "tie_word_embeddings"});
  }
}

TEST_CASE("weights that do not fit the config are refused by name") {
  Checkpoint llama("llama-biased");
  const std::string name = "model.layers.1.mlp.up_proj.weight";
  std::string cause;
  SUBCASE("missing") {
    llama.stored.erase(name);
    cause = "has no \"" + name;
  }
  SUBCASE("no head") {
    llama.stored.erase("lm_head.weight");
    cause = "tie_word_embeddings";
  }
  SUBCASE("twice") {
    llama.stored["module." + name] = llama.clean[name];
    cause = "both mean";
  }
  SUBCASE("twice, with and without the model's own prefix") {
    llama.stored[name.substr(6)] = llama.clean[name];
    cause = "both mean";
  }
  SUBCASE("shape") {
    llama.configure("vocab_size", 44);
    cause = "[43, 16], but the config asks for [44";
  }
  SUBCASE("transposed") {
    llama.stored[name] = ones({16, 27});
    cause = "transposed";
  }
  SUBCASE("integers") {
    llama.stored[name] = ones({27, 16}, DType::i8);
    cause = "is i8";
  }
  SUBCASE("fp8 with its scale") {
    llama.stored[name] = ones({27, 16}, DType::f8e4m3);
    llama.stored[name + "_scale"] = ones({});
    cause = "is f8e4m3";
  }
  SUBCASE("a layer too many") {
    llama.configure("num_hidden_layers", 1);
    cause = "\"model.layers.1.";
  }
  SUBCASE("a bias too many") {
    llama.configure("mlp_bias", false);
    cause = "bias\" has no place";
  }
  SUBCASE("another model") {
    llama.stored = Checkpoint("gpt2").clean;
    cause = "another model";
  }
  llama.save().check_refusal({"model.safetensors: ", cause});
}

TEST_CASE("an index decides which file a tensor comes from") {
  Checkpoint llama("llama");
  const std::string name = "model.norm.weight";
  llama.save_indexed(name);
  SUBCASE("over an equal copy in a later file") {
    write_safetensors(llama.folder / "two", llama.stored);
    llama.check_loads_clean();
  }
  SUBCASE("but not over a different one, which transformers would take") {
    llama.stored[name] = zeros({24});
    write_safetensors(llama.folder / "two", llama.stored);
    llama.check_refusal({"/two: ", name, "differs from the copy in one"});
  }
  SUBCASE("over a stale copy in an earlier file") {
    write_safetensors(llama.folder / "one",
                      {{name, llama.clean.at(name)}, {"lm_head.weight", zeros({2})}});
    llama.check_loads_clean();
  }
  SUBCASE("unless there is a model.safetensors, as in transformers") {
    write_safetensors(llama.folder / "one", {{name, zeros({24})}});
    llama.save().check_loads_clean();
  }
  SUBCASE("which is also read if the index has outlived its files") {
    fs::remove(llama.folder / "one");
    fs::remove(llama.folder / "two");
    llama.save().check_loads_clean();
  }
  SUBCASE("or does not list the tensor") {
    llama.stored.erase(name);
    llama.save_indexed("model.embed_tokens.weight");
    write_safetensors(llama.folder / "two", llama.clean);
    llama.check_loads_clean();
  }
  SUBCASE("a missing file is named") {
    fs::remove(llama.folder / "one");
    llama.check_refusal({"/one: is missing", name});
  }
  SUBCASE("so is a file without its tensor") {
    write_safetensors(llama.folder / "one", {});
    llama.check_refusal({"/one: ", name, "is missing"});
  }
  SUBCASE("and a damaged index") {
    for (const char* index :
         {"[]", R"({"weight_map": {"a": 1}})", R"({"weight_map": {"a": "../x"}})"}) {
      llama.folder.write(index_name, index);
      llama.check_refusal({text(index_name, ": ")});
    }
  }
}

TEST_CASE("weights are found through the Hub cache's links, or where the config says") {
  Checkpoint gpt2("gpt2");
  const ScratchFolder blobs;
  write_safetensors(blobs / "1f", gpt2.stored);
  fs::create_symlink(".." / blobs.path().filename() / "1f", gpt2.folder / "model.safetensors");
  gpt2.check_loads_clean();

  gpt2.config.weights_file = "other.safetensors";
  fs::rename(gpt2.folder / "model.safetensors", gpt2.folder / "other.safetensors");
  gpt2.check_loads_clean();

  fs::remove(blobs / "1f");
  gpt2.check_refusal({"other.safetensors: ", "it is a link to"});
}

TEST_CASE("a repository in the Hub's cache stands for its main snapshot, or its only one") {
  const ScratchFolder repository;
  const auto add_snapshot = [&](const std::string& commit, const fs::path& fixture) {
    fs::create_directories(repository / "blobs");
    fs::create_directories(repository / "snapshots" / commit);
    for (const std::string name : {"config.json", "model.safetensors"}) {
      fs::copy("fixtures/models" / fixture / name, repository / "blobs" / (commit + name));
      fs::create_symlink(text("../../blobs/", commit, name),
                         repository / "snapshots" / commit / name);
    }
  };
  const auto check_opens = [&](const char* fixture) {
    const ModelSource model = open_model(repository.path(), 0);
    for (const auto& [name, weight] : Checkpoint(fixture).clean) {
      CHECK(same_bits(model.read(name, Slice(weight.shape())), weight));
    }
  };
  add_snapshot("1f", "gpt2");
  check_opens("gpt2");
  add_snapshot("2e", "llama");
  check_refused([&] { (void)open_model(repository.path(), 0); }, {"pass one of the folders"});
  repository.write("refs/main", "2e");
  check_opens("llama");
}

TEST_CASE("a variant is read if there are no other weights") {
  Checkpoint llama("llama");
  SUBCASE("in one file") {
    write_safetensors(llama.folder / "model.fp16.safetensors", llama.stored);
  }
  SUBCASE("in shards") {
    llama.save_indexed("model.norm.weight");
    fs::rename(llama.folder / index_name, llama.folder / "model.safetensors.index.fp16.json");
    llama.folder.write("model.fp16-00001-of-00002.safetensors", "");
  }
  llama.check_loads_clean();
  for (const char* other : {"model.bf16.safetensors", "pytorch_model.bin"}) {
    llama.folder.write(other, "");
    llama.check_refusal({"has both", "fp16", other});
    fs::remove(llama.folder / other);
  }
}

TEST_CASE("a folder without usable weights says what it has instead") {
  Checkpoint gpt2("gpt2");
  gpt2.check_refusal({"has no model.safetensors", "random weights"});
  gpt2.folder.write("pytorch_model.bin", "");
  gpt2.check_refusal({"only pytorch_model.bin", "save_pretrained"});
  gpt2.folder.write("model-00001-of-00002.safetensors", "");
  gpt2.check_refusal({"model-00001-of-00002.safetensors", "restore the index"});
  gpt2.folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  gpt2.check_refusal({"model.safetensors: is a Git LFS pointer"});
}

TEST_CASE("experts load from a matrix each or fused, and a missing one is named") {
  Checkpoint checkpoint("mixtral");
  const std::string stored = "model.layers.1.block_sparse_moe.experts.";
  const std::string fused = "model.layers.1.mlp.experts.gate_up_proj";
  const auto rows = [&](const std::string& key) {
    return slice(checkpoint.clean.at(stored + key), 0, {3, 6});
  };
  const Tensor wanted = stack({concatenate({rows("4.w1.weight"), rows("4.w3.weight")}, 0),
                               concatenate({rows("5.w1.weight"), rows("5.w3.weight")}, 0)},
                              0);
  const Slice part = Slice({14, 16, 16}).with(0, Range{4, 6}).with(1, {{3, 6}, {11, 14}});
  CHECK(same_bits(open_model("fixtures/models/mixtral", 0).read(fused, part), wanted));

  const ScratchFolder saved;
  write_model_folder(saved.path(), open_model("fixtures/models/mixtral", 0));
  CHECK(same_bits(open_model(saved.path(), 0).read(fused, part), wanted));

  checkpoint.stored[stored + "14.w1.weight"] = checkpoint.clean.at(stored + "0.w1.weight");
  checkpoint.save().check_refusal({"experts.14.w1.weight", "has no place"});
  checkpoint.stored.erase(stored + "9.w2.weight");
  checkpoint.save().check_refusal({"has no", "layers.1.mlp.experts.9.down_proj.weight"});
}

TEST_CASE("gemma3's language model loads under its old and its new names, beside a vision tower") {
  for (const std::string prefix : {"language_model.model.", "model.language_model."}) {
    Checkpoint gemma("gemma3_text");
    Json own = Json::parse(gemma.config.json);
    own.erase("final_logit_softcapping");
    gemma.config = parse_config(Json{{"model_type", "gemma3"}, {"text_config", own}}.dump(), "c");
    gemma.replace_in_keys("model.", "model.language_model.");
    gemma.clean = gemma.stored;
    gemma.replace_in_keys("model.language_model.", prefix);
    for (const char* key : {"vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight",
                            "model.multi_modal_projector.mm_soft_emb_norm.weight"})
      gemma.stored[key] = zeros({3});
    gemma.save().check_loads_clean();
  }
}

TEST_CASE("MXFP4 experts are refused by name") {
  Checkpoint gpt("gpt_oss");
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  gpt.stored.erase(name);
  gpt.save().check_refusal({"has no", name + '"'});
  gpt.stored[name + "_blocks"] = zeros({14, 16, 1, 16}, DType::u8);
  gpt.save().check_refusal({"gate_up_proj_blocks", "MXFP4"});
}

TEST_CASE("a block beyond the last is ignored only if it predicts a further token") {
  Checkpoint deepseek("deepseek_v3");
  deepseek.stored["model.layers.2.input_layernorm.weight"] = zeros({16});
  deepseek.save().check_refusal({"layers.2.input_layernorm", "has no place"});
  deepseek.stored["model.layers.2.eh_proj.weight"] = zeros({16, 32});
  const std::string bias = "model.layers.1.mlp.gate.e_score_correction_bias";
  const WeightFiles files(deepseek.save().folder.path(), deepseek.config);
  CHECK(same_bits(files.read(bias, Slice({12})), deepseek.clean.at(bias)));
}

}  // namespace

}  // namespace goldshard::test
