// Rows that are long enough for `compare` to replay attention in blocks.

#include "cli/golden_run.hpp"
#include "core/text.hpp"
#include "io/file.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

const std::string attention = "model.layers.0.self_attn.";

GoldenRun long_run(const std::string& window, const std::string& options) {
  const ScratchFolder scratch;
  write_file(
      scratch / "config.json",
      text(R"({"model_type": "mistral", "vocab_size": 19, "hidden_size": 16, "intermediate_size": 8,
                      "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
                      "initializer_range": 0.3, "sliding_window": )",
           window, "}"));
  return GoldenRun(words("--batch 1 --seq 270 --until backward " + options) +
                   Arguments{"--model", scratch / "config.json"});
}

TEST_CASE("on long rows a right dump passes, and an error of 3% in any result of attention fails") {
  for (const char* options : {"--dtype bf16", "--dropout 0.2"}) {
    const GoldenRun golden = long_run("100", options);
    run_json(golden.compare(golden.read()));
    for (const char* ending :
         {"o_proj.input", "q_proj.output.grad", "k_proj.output.grad", "v_proj.output.grad"}) {
      const std::string name = attention + ending;
      INFO(name, " with ", std::string(options));
      CHECK(golden.cause(name, cast(golden.read().at(name), DType::f32) * 1.03) == "scaled");
    }
  }
}

TEST_CASE("on long rows a window that is too wide is named, though blocks leave out its keys") {
  const GoldenRun golden = long_run("100", "--dropout 0.2");
  for (const char* window : {"101", "null"}) {
    const std::string name = attention + "o_proj.input";
    CHECK(golden.cause(name, long_run(window, "--dropout 0.2").read().at(name)) ==
          "attention-mask");
  }
}

}  // namespace
}  // namespace goldshard::test
