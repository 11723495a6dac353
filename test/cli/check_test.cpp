#include <doctest/doctest.h>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

Arguments check(const std::string& options) {
  return words("check --steps 2 --batch 3 --seq 8 " + options);
}

TEST_CASE("check --json reports one layout") {
  const auto result = run_json(check("--tp 2 --dp 2"));
  CHECK(result.at("verdict") == "pass");
  CHECK(result.at("identical") == true);
  CHECK(result.at("tensors") > 100);
  CHECK(result.at("elements") > result.at("tensors"));
  CHECK(result.at("differing") == 0);
  CHECK(result.at("digest").at("dense").get<std::string>().size() == 16);
  CHECK(result.at("digest").at("sharded") == result.at("digest").at("dense"));
  REQUIRE(result.at("loss").size() == 2);
  CHECK(result.at("loss")[1] < result.at("loss")[0]);
  CHECK(result.at("seconds").at("dense") > 0);
  CHECK(result.at("seconds").at("sharded") > 0);
  REQUIRE(result.at("ranks").size() == 4);
  for (const auto& rank : result.at("ranks")) {
    for (const char* key : {"parameter_bytes", "optimizer_bytes", "matmul_flops", "sent_bytes"}) {
      CHECK(rank.at(key) > 0);
    }
  }
}

TEST_CASE("check without a layout sweeps several, which share one digest") {
  const auto result = run_json(check("--steps 1"));
  CHECK(result.at("identical") == true);
  REQUIRE(result.at("layouts").size() > 2);
  for (const auto& layout : result.at("layouts")) {
    CHECK(layout.at("digest") == result.at("layouts")[0].at("digest"));
  }
  CHECK(result.at("contrast").at("differing") > 0);
}

TEST_CASE("check exits 1 with ordinary reductions, and says where they first differ") {
  const auto result = run_json(check("--tp 2 --reduction rounded"), 1);
  CHECK(result.at("verdict") == "fail");
  CHECK(result.at("identical") == false);
  CHECK(result.at("differing") > 0);
  CHECK(result.at("digest").at("sharded") != result.at("digest").at("dense"));
  const auto& first = result.at("first");
  CHECK(first.at("tensor") == "model.layers.0.self_attn.o_proj.output");
  CHECK(first.at("dense") != first.at("sharded"));
  CHECK(first.at("ulps") > 0);

  const Outcome plain = run_program(check("--tp 2 --reduction rounded"));
  CHECK(plain.status == 1);
  CHECK(plain.out.find("model.layers.0.self_attn.o_proj.output") != std::string::npos);
}

TEST_CASE("check is inconclusive where equal bits show nothing, and says what to do") {
  for (const auto& [options, advice] :
       {std::pair{"--dp 2 --dtype f16 --loss-scale 1099511627776", "lower --loss-scale"},
        {"--dp 2 --dtype f16 --loss-scale 9.094947017729282e-13", "higher --loss-scale"},
        {"--dp 2 --lr 1e30", "diverged in step 2"},
        {"--tp 2 --eps 0 --steps 1", "diverged in step 1"},
        {"--lr 1e30", "lower --lr"},
        {"--zero 3 --sp", "nothing is split"},
        {"--micro-batches 2 --batch 1", "nothing is split"}}) {
    const Arguments command = check(std::string("--layers 1 ") + options);
    CAPTURE(command.back());
    const auto result = run_json(command, 1);
    CHECK(result.at("verdict") == "inconclusive");
    CHECK(result.at("identical") == true);
    CHECK(result.at("reason").get<std::string>().find(advice) != std::string::npos);
  }
  const Outcome plain = run_program(check("--layers 1 --tp 1"));
  CHECK(plain.status == 1);
  CHECK(plain.out.find("INCONCLUSIVE") != std::string::npos);
  CHECK(plain.out.find("IDENTICAL") == std::string::npos);
  CHECK(run_json(check("--layers 1 --tp 2 --reduction rounded --lr 1e30"), 1).at("verdict") ==
        "fail");
}

TEST_CASE("check passes what one rank does otherwise, and a sweep of a model with one head") {
  run_json(check("--layers 1 --micro-batches 2"));
  run_json(check("--layers 1 --recompute"));
  const ScratchFolder scratch;
  const fs::path config = scratch.write("config.json", R"({"model_type": "gpt2", "vocab_size": 9,
      "n_embd": 4, "n_layer": 1, "n_head": 1})");
  CHECK(run_json(check("--model") + Arguments{config}).at("verdict") == "pass");
}

TEST_CASE("conform is inconclusive on one rank") {
  const auto result = run_json(words("conform --ranks 1"), 1);
  CHECK(result.at("verdict") == "inconclusive");
  CHECK(result.at("passed") == false);
  CHECK(run_json(words("conform --ranks 2")).at("verdict") == "pass");
}

TEST_CASE("check refuses bad usage with the cause") {
  check_bad_input({}, {"give a command"});
  check_bad_input(words("check --tensor-parallel 2"), {"--tensor-parallel"});
  check_bad_input(words("check --tp 0"), {"--tp", "0"});
  check_bad_input(words("check --tp two"), {"--tp", "two"});
  check_bad_input(words("check --dtype fp8"), {"--dtype", "fp8", "bf16"});
  check_bad_input(words("check --tp 9 --json"), {"--tp 9", "8 query heads"});
}

TEST_CASE("check refuses bad files with the cause") {
  const ScratchFolder scratch;
  const Arguments with_model = words("check --tp 2 --model") + Arguments{scratch / "model"};
  const Arguments with_tokens = words("check --tp 2 --tokens") + Arguments{scratch / "ids.json"};
  check_bad_input(with_model, {"there is no model"});
  check_bad_input(with_tokens, {"ids.json", "No such file"});

  scratch.write("ids.json", "[[1, 2, 256]]");
  check_bad_input(with_tokens, {"ids.json", "token id", "256"});

  fs::copy("fixtures/models/gpt2", scratch / "model");
  auto config = nlohmann::json::parse(contents_of(scratch / "model/config.json"));
  config["vocab_size"] = 1000;
  scratch.write("model/config.json", config.dump());
  check_bad_input(with_model, {"wte.weight", "has shape", "1000"});

  const fs::path weights = scratch / "model/model.safetensors";
  fs::resize_file(weights, fs::file_size(weights) - 100);
  check_bad_input(with_model, {"model.safetensors", "cut"});
}

}  // namespace
}  // namespace goldshard::test
