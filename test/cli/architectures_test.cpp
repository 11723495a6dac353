// What the architectures beyond Llama and GPT-2 add to `golden` and `compare`.

#include <cmath>

#include <goldshard/nn/attention.hpp>

#include "cli/golden_run.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

std::string fixture(const std::string& name, const std::string& batch = "tokens") {
  const std::string folder = "fixtures/models/" + name;
  return "--model " + folder + " --tokens " + folder + "/" + batch + ".safetensors";
}

TEST_CASE("every fixture's rank files pass, with tolerances and bit for bit") {
  for (const auto& entry : std::filesystem::directory_iterator("fixtures/models")) {
    const std::string name = entry.path().filename();
    CAPTURE(name);
    const GoldenRun golden(fixture(name) + " --layers 1 --tp 4 --sp --dtype bf16 --dropout 0.1");
    const Arguments compare{"compare", golden.folder(), golden.folder(), "--require-all"};
    run_json(compare);
    run_json(compare + words("--exact"));
  }
}

TEST_CASE("a rank's file has every kv head that it uses, in fused weights and norms too") {
  const auto shape = [](const char* model, const std::string& name) {
    const GoldenRun golden(fixture(model) + " --layers 1 --tp 4");
    return golden.read("rank1.safetensors").at("model.layers.0.self_attn." + name).shape();
  };
  // Its query heads 2 and 3 belong to kv heads 0 and 1.
  CHECK(shape("phi3", "qkv_proj.weight") == Shape{6 * 8, 14});
  CHECK(shape("olmo2", "k_norm.weight.grad") == Shape{2 * 8});
  CHECK(shape("qwen3", "k_norm.output") == Shape{4, 11, 2, 8});
  CHECK(shape("gemma3_text", "q_norm.input.grad") == Shape{4, 2, 11, 8});
}

TEST_CASE("a wrong window, mask or cap in attention is named") {
  const GoldenRun golden(fixture("gemma2", "packed") + " --layers 1");
  const Tensors right = golden.read();
  const std::string layer = "model.layers.0.self_attn.";
  const auto heads = [&](const char* name) {
    return constant(reshape(right.at(layer + name + "_proj.output"), {4, 11, -1, 8}));
  };
  const RotaryOptions turn{.positions = right.at("position_ids")};
  const Tensor start = reshape(arange(11) - right.at("position_ids"), {4, 1, 11, 1});
  const auto cause_with = [&](const std::function<void(AttentionOptions&)>& spoil) {
    AttentionOptions options{.scale = 1 / std::sqrt(3),
                             .window = 4,
                             .softcap = 1.5,
                             .mask = equal(start, transpose(start))};
    spoil(options);
    const Variable y =
        attention(rotary(heads("q"), rotary_frequencies(8), turn),
                  rotary(heads("k"), rotary_frequencies(8), turn), heads("v"), options);
    return golden.cause(layer + "o_proj.input", reshape(y.value(), {4, 11, -1}));
  };
  CHECK(cause_with([](auto&) {}) == "pass");
  CHECK(cause_with([](auto& o) { o.softcap.reset(); }) == "missing-cap");
  CHECK(cause_with([](auto& o) { o.scale.reset(); }) == "attention-scale");
  CHECK(cause_with([](auto& o) { o.mask.reset(); }) == "attention-mask");
  for (const int window : {3, 5, 11})
    CHECK(cause_with([=](auto& o) { o.window = window; }) == "attention-mask");
  CHECK(cause_with([](auto& o) { o.softcap = 1.501; }) == "unknown");
}

TEST_CASE("a cap or an offset that was left out is named, in backward too") {
  const GoldenRun golden(fixture("gemma2") + " --layers 1");
  const Tensors right = golden.read();
  CHECK(golden.cause("logits", right.at("lm_head.output")) == "missing-cap");
  CHECK(golden.cause("lm_head.output.grad", right.at("logits.grad")) == "missing-cap");
  const Variable plain =
      rms_norm(constant(right.at("model.norm.input")), constant(right.at("model.norm.weight")));
  CHECK(golden.cause("model.norm.output", plain.value()) == "missing-offset");
}

TEST_CASE("a norm of heads that forgets the other ranks is named") {
  const std::string norm = "model.layers.0.self_attn.q_norm";
  const GoldenRun across(fixture("olmo2") + " --layers 1 --tp 2");
  const Tensor x = reshape(across.read().at(norm + ".input"), {4, 11, 2, -1});
  const Tensor halves = reshape(x / sqrt(unsqueeze(mean(x * x, -1), -1) + 1e-2), {4, 11, -1});
  CHECK(across.cause(norm + ".output", halves * across.read().at(norm + ".weight")) ==
        "local-statistic");

  const GoldenRun each(fixture("qwen3") + " --layers 1 --tp 2");
  const Tensors own = each.read("rank0.safetensors");
  const Tensor terms =
      own.at(norm + ".output.grad") * own.at(norm + ".output") / own.at(norm + ".weight");
  CHECK(each.cause(norm + ".weight.grad", sum(reshape(terms, {-1, 8}), 0)) == "missing-reduce");
}

TEST_CASE("values at masked positions are not judged, and all others are") {
  // Here the first label after the padding counts, so the padding reaches the loss.
  for (const std::string& job : {fixture("gpt2-batches", "right"), fixture("mistral", "left"),
                                 std::string("--model fixtures/models/gemma3_text --dtype bf16 "
                                             "--tokens fixtures/dumps/left.json")}) {
    CAPTURE(job);
    const GoldenRun golden(job + " --layers 1");
    for (const double garbage : {0.0, 1e3, double{NAN}}) {
      Tensors dump = golden.read();
      const Tensor masked = unsqueeze(equal(dump.at("attention_mask"), 0), 2);
      for (auto& [name, value] : dump) {
        if (value.ndim() > 2)
          value = select(value.ndim() == 4 ? unsqueeze(masked, 1) : masked, garbage, value);
      }
      CHECK(run_json(golden.compare(dump) + words("--require-all")).at("unknown").empty());
      run_json(golden.compare(dump) + words("--exact"));
      dump.at("logits") = dump.at("logits") * 1.125;
      CHECK(run_json(golden.compare(dump), 1).at("first").at("cause") == "scaled");
    }
  }
}

TEST_CASE("eager attention's average over a row without keys passes, with a note") {
  const GoldenRun golden(
      "--model fixtures/models/gemma2 --layers 1 --dtype bf16 --tokens "
      "fixtures/dumps/left.json");
  const auto notes =
      run_json({"compare", golden.folder(), "fixtures/dumps/gemma2-eager", "--partial"})
          .at("notes");
  CHECK(notes.dump().find("averages its whole row") != std::string::npos);
}

TEST_CASE("a golden folder has the newest format and every key, whatever its step") {
  const GoldenRun golden(fixture("gpt2-batches", "right") + " --layers 1");
  const auto manifest = nlohmann::json::parse(contents_of(golden.folder() / "manifest.json"));
  CHECK(manifest.at("format") == 4);
  CHECK(manifest.at("omitted") == nlohmann::json::array());
  const auto defaults = nlohmann::json::parse(R"({"router_loss": 0, "no_decay": [],
      "linear_format": null, "scale_rule": "ocp", "until": "update", "only": []})");
  for (const auto& entry : defaults.items())
    CHECK(manifest.at("options").at(entry.key()) == entry.value());
}

// Written by: golden --model fixtures/dumps/gpt2.json --tokens fixtures/dumps/left.json
// --no-decay '*bias' --dtype bf16 --lr 0.1
TEST_CASE("a stored folder of format 2 opens") {
  const ScratchFolder dump;
  const std::string stored = "fixtures/golden-format-2";
  std::filesystem::copy(stored + "/dense.safetensors", dump / "rank0.safetensors");
  run_json({"compare", stored, dump.path(), "--require-all"});
}

}  // namespace
}  // namespace goldshard::test
