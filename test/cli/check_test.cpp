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
