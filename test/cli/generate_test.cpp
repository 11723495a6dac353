#include <doctest/doctest.h>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

Arguments generate(const std::string& options) {
  return words("generate --prompt-ids 1,2,3 --max-new-tokens 4 " + options);
}

TEST_CASE("generate prints the same tokens and digest on any split") {
  const nlohmann::json dense = run_json(generate("--tp 1"));
  CHECK(dense.at("tokens").size() == 4);
  CHECK(run_json(generate("--tp 3 --sp --pp 2")) == dense);
  CHECK(run_json(generate("--quantize 4")).at("digest") != dense.at("digest"));
}

TEST_CASE("generate accepts the options of training, and says that they have no effect") {
  const Outcome outcome = run_program(generate("--lr 0.1 --json"));
  CHECK(outcome.status == 0);
  CHECK(outcome.err == "goldshard: generate does not train, so --lr has no effect\n");
  CHECK(outcome.json() == run_json(generate("--tp 1")));
}

TEST_CASE("a prompt may be typed or pasted in any plain form") {
  const nlohmann::json clean = run_json(generate(""));
  for (const std::string ids : {"[1, 2, 3]", "1 2 3", " [[1, 2, 3]]\n", "[  1   2\n   3]",
                                "(1, 2, 3)", "1\n2\n3\n", "1,2,3,", "[\n  1,\n  2,\n  3\n]"}) {
    CAPTURE(ids);
    CHECK(run_json(generate("--prompt-ids") + Arguments{ids}) == clean);
  }
  for (const auto& [ids, cause] : {std::pair{"tensor([[1, 2, 3]])", "tolist()"},
                                   {"[[1, 2], [3, 4]]", "one row"},
                                   {"1 2\n3 4", "one row"},
                                   {"1,024 2,048", "\"024 2\""},
                                   {"[1, 2, ..., 9]", "\"...\""},
                                   {"[1, -2]", "out of range"},
                                   {"[]", "at least one"}}) {
    check_bad_input(generate("--prompt-ids") + Arguments{ids}, {cause});
  }
}

TEST_CASE("generate counts the prompt and the cache in its estimate") {
  std::string prompt = "1";
  for (int i = 0; i < 20000; ++i) prompt += ",1";
  const Arguments limited = generate("--memory-limit 0.1");
  run_json(limited);
  check_bad_input(limited + Arguments{"--prompt-ids", prompt}, {"needs about"});
  check_bad_input(limited + words("--max-new-tokens 1000000"), {"needs about"});
  check_bad_input(limited + words("--max-new-tokens 20000 --no-cache"), {"needs about"});
  check_bad_input(limited + words("--max-new-tokens 1000000 --model tiny-gpt2"), {"256 positions"});
}

TEST_CASE("generate refuses bad options by name") {
  check_bad_input(generate("--group-size 32"), {"--group-size needs --quantize"});
  check_bad_input(generate("--memory-limit 0.001"), {"needs about", "--memory-limit"});
  check_bad_input(generate("--prompt-ids 1,x"), {"--prompt-ids"});
  check_bad_input(generate("--linear-format fp8"), {"--linear-format", "--quantize"});
}

TEST_CASE("generate picks no token among logits that have overflowed") {
  const ScratchFolder scratch;
  const auto config = scratch.write("config.json", R"({"model_type": "granite", "vocab_size": 50,
      "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
      "logits_scaling": 1e-9})");
  check_failure(run_program(generate("--dtype f16 --model") + Arguments{config}), 3, {"infinity"});
}

}  // namespace
}  // namespace goldshard::test
