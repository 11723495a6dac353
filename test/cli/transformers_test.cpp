// Configs and token files mean what they mean to transformers, or are refused by the key's name.

#include <doctest/doctest.h>

#include "cli/golden_run.hpp"

namespace goldshard::test {
namespace {

struct Jobs {
  ScratchFolder scratch;

  // --model, for a small Llama with these `changes`.
  [[nodiscard]] Arguments model(const std::string& changes) const {
    auto config = nlohmann::json::parse(R"({"model_type": "llama", "vocab_size": 50,
        "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3})");
    config.update(nlohmann::json::parse("{" + changes + "}"));
    return {"--model", scratch.write("config.json", config.dump())};
  }

  [[nodiscard]] Arguments tokens(const std::string& fields = R"("labels": null)") const {
    return {"--tokens", scratch.write("ids.json", R"({"input_ids": [3, 4, 5, 6, 7, 8, 9, 10], )" +
                                                      fields + "}")};
  }

  [[nodiscard]] static double loss(const Arguments& job) {
    return run_json(words("train --steps 1") + job).at("loss")[0];
  }
};

const std::string mixtral = R"("model_type": "mixtral", )";
const std::string all_labels = R"("labels": [3, 4, 5, 6, 7, 8, 9, 10], )";
const std::string padding = R"("attention_mask": [1, 1, 1, 1, 1, 0, 0, 0])";

// The numbers are transformers' losses on the weights that `golden` writes for these jobs.
doctest::Approx as_in_transformers(double loss) {
  return doctest::Approx(loss).epsilon(1e-6);
}

TEST_CASE_FIXTURE(Jobs, "Mixtral has its window in every layer") {
  const double mixed = loss(tokens() + model(mixtral + R"("sliding_window": 3,
      "layer_types": ["full_attention", "sliding_attention"])"));
  CHECK(mixed == as_in_transformers(4.8235497));
  CHECK(mixed == loss(tokens() + model(mixtral + R"("sliding_window": 3)")));
}

TEST_CASE_FIXTURE(Jobs,
                  "output_router_logits adds the balancing loss, unless --router-loss is given") {
  const std::string weight =
      mixtral + R"("router_jitter_noise": 0.1, "router_aux_loss_coef": 0.02)";
  const double plain = loss(tokens() + model(weight));
  const Arguments job = tokens() + model(weight + R"(, "output_router_logits": true)");
  CHECK(loss(job) == as_in_transformers(5.0629053));
  CHECK(loss(job + words("--router-loss 0")) == plain);

  const Arguments save{"--overwrite", "--save", scratch / "run"};
  for (const Arguments& start : {job, job + words("--router-loss 0")}) {
    run_json(words("train --steps 1") + start + save);
    CHECK(run_json({"train", "--steps", "2", "--resume", scratch / "run"}).at("digest") ==
          run_json(words("train --steps 2") + start).at("digest"));
  }
}

TEST_CASE_FIXTURE(Jobs, "a label counts at a masked token, on any split and in compare") {
  const Arguments job = model("") + tokens(all_labels + padding);
  CHECK(loss(job) == as_in_transformers(5.9696908));
  run_json(words("check --steps 1 --tp 2 --cp 2") + job);
  const GoldenRun golden(job);
  run_json(golden.compare(golden.read()));

  const std::string positions = R"(, "position_ids": [0, 1, 2, 3, 4, -1, -1, -1])";
  CHECK(loss(model("") + tokens(padding + positions)) == loss(model("") + tokens(padding)));
  check_bad_input(words("train") + model("") + tokens(all_labels + padding + positions),
                  {"position_ids[0, 5] is -1"});
}

TEST_CASE_FIXTURE(Jobs, "token types are refused where transformers would embed them") {
  const double plain = loss(tokens());
  const Arguments typed = tokens(R"("token_type_ids": [0, 0, 0, 0, 0, 0, 0, 0])");
  CHECK(loss(typed) == plain);
  check_bad_input(words("train --model tiny-gpt2") + typed, {"token_type_ids"});
}

TEST_CASE_FIXTURE(Jobs, "generate refuses to pass a window that only transformers' cache applies") {
  for (const std::string key : {"sliding_window", "attention_chunk_size"}) {
    const Arguments generate = words("generate --prompt-ids 1,2,3") + model('"' + key + "\": 4");
    CHECK(run_program(generate + words("--max-new-tokens 2")).status == 0);
    CHECK(run_program(generate + words("--max-new-tokens 3 --no-cache")).status == 0);
    check_bad_input(generate + words("--max-new-tokens 3"), {key, "4 tokens", "--no-cache"});
  }
}

}  // namespace
}  // namespace goldshard::test
