#include "cli/golden_run.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("--layers keeps the first blocks as they are, and the rest of the model") {
  const std::string job = "--model fixtures/models/qwen3 --batch 1 --seq 8";
  const Tensors all = GoldenRun(job).read();
  const GoldenRun cut(job + " --layers 1");
  const Tensors first = cut.read();
  for (const char* name : {"model.layers.0.output", "model.norm.weight", "lm_head.weight"})
    CHECK(same_bits(first.at(name), all.at(name)));
  CHECK(same_bits(first.at("model.norm.input"), all.at("model.layers.0.output")));
  const auto config = nlohmann::json::parse(contents_of(cut.folder() / "model/config.json"));
  CHECK(config.at("num_hidden_layers") == 1);
  CHECK(config.at("layer_types").size() == 1);

  check_bad_input(words("check --layers 4"), {"--layers 4", "model's 3"});
  check_bad_input(words("generate --prompt-ids 1 --layers 0"), {"--layers"});
}

TEST_CASE("--no-decay spares what its patterns match, and compare knows it") {
  const std::string job = "--model fixtures/dumps/llama.json --batch 2 --seq 4 --lr 0.1";
  const Tensors decayed = GoldenRun(job + " --weight-decay 0.5").read();
  const Tensors spared = GoldenRun(job + " --weight-decay 0").read();
  const GoldenRun golden(job + " --weight-decay 0.5 --no-decay *bias,*norm*");
  for (const auto& entry : golden.read()) {
    const std::string& name = entry.first;
    const bool matches =
        name.find(".bias") != std::string::npos || name.find("norm") != std::string::npos;
    CHECK_MESSAGE(same_bits(entry.second, (matches ? spared : decayed).at(name)), name);
  }
  const std::string name = "model.layers.0.mlp.up_proj.bias.updated";
  CHECK(golden.cause(name, spared.at(name)) == "pass");
  CHECK(golden.cause(name, decayed.at(name)) == "weight-decay");

  const Arguments train = words("train --steps 1 " + job + " --no-decay");
  check_bad_input(train + Arguments{"bias,*norm*"}, {"\"bias\" matches no parameter"});
  check_bad_input(train + Arguments{"*ln_*"}, {"\"*ln_*\" matches no parameter"});
  const Outcome idle = run_program(train + Arguments{"*norm*,*ln_*"});
  CHECK(idle.status == 0);
  CHECK(idle.err.find("\"*ln_*\" matches no parameter") != std::string::npos);
}

TEST_CASE("a checkpoint remembers --layers and --no-decay") {
  const ScratchFolder folder;
  const Arguments job = words("train --batch 2 --seq 4 --layers 2 --no-decay *bias,*norm* --steps");
  run_json(job + Arguments{"1", "--save", folder / "run"});
  const Arguments resume{"train", "--steps", "2", "--resume", folder / "run"};
  CHECK(run_json(resume + words("--model tiny-llama")).at("digest") ==
        run_json(job + words("2")).at("digest"));
  check_bad_input(resume + words("--layers 1"), {"--layers 2"});
  check_bad_input(resume + words("--no-decay *bias"), {"--no-decay *bias,*norm*"});
}

}  // namespace
}  // namespace goldshard::test
