#include <doctest/doctest.h>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

// What `command` says on standard error about a small Llama with these `changes`.
std::string warnings(const std::string& command, const std::string& changes) {
  auto config = nlohmann::json::parse(R"({"model_type": "llama", "vocab_size": 101,
      "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4})");
  config.update(nlohmann::json::parse("{" + changes + "}"));
  const ScratchFolder scratch;
  const Outcome outcome = run_program(words(command + " --json --model") +
                                      Arguments{scratch.write("config.json", config.dump())});
  CHECK(outcome.status == 0);
  CHECK(outcome.json().is_object());
  return outcome.err;
}

void check_warns(const std::string& changes, const std::string& fragment) {
  for (const char* command : {"generate --prompt-ids 1 --max-new-tokens 1", "train --steps 1"}) {
    const std::string said = warnings(command, changes);
    CAPTURE(said);
    CHECK(said.starts_with("goldshard: warning: "));
    CHECK(said.find(fragment) != std::string::npos);
  }
}

TEST_CASE("a window that transformers would apply gets a warning") {
  check_warns(R"("sliding_window": 4)", "sliding_window is 4");
  check_warns(R"("attention_chunk_size": 4)", "attention_chunk_size is 4");
  check_warns(R"("layer_types": ["sliding_attention"], "sliding_window": 4)", "layer_types");
  check_warns(R"("model_type": "gpt2", "sliding_window": 4)", "sliding_window is 4");
}

TEST_CASE("a config that transformers cannot load gets a warning") {
  check_warns(R"("pad_token_id": 101)", "pad_token_id is 101; transformers 5 cannot load");
  check_warns(R"("pad_token_id": -102)", "pad_token_id is -102");
  check_warns(R"("hidden_size": 30, "head_dim": 8)", "hidden_size is 30");
  check_warns(R"("initializer_range": 1.5)", "initializer_range");
  check_warns(R"("layer_types": ["full_attention", "full_attention"])", "list 1 layers");
  check_warns(R"("vocab_size": 101.0)", "type int");
  check_warns(R"("mlp_bias": null)", "type bool");
  check_warns(R"("model_type": "gpt2", "layer_norm_epsilon": 0)", "type float");
}

TEST_CASE("a config that transformers runs as we do gets none") {
  for (const char* changes : {R"("sliding_window": null, "pad_token_id": -1, "head_dim": null)",
                              R"("sliding_window": 4, "layer_types": ["full_attention"])",
                              R"("model_type": "gpt2", "pad_token_id": 500)"}) {
    CHECK(warnings("train --steps 1", changes) == "");
  }
}

}  // namespace
}  // namespace goldshard::test
