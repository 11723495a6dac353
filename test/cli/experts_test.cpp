// Experts, context and the ways to save memory, in each command.

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "cli/golden_run.hpp"
#include "core/text.hpp"

namespace goldshard::test {
namespace {

const std::string mixture = "--model tiny-moe --layers 1 --batch 3 --seq 20 ";
const std::string router = "model.layers.0.mlp.gate.";
const std::string experts = "model.layers.0.mlp.experts.";

TEST_CASE("options that do not fit the model or each other are refused") {
  check_bad_input(words("check --dp 2 --ep 2"), {"--ep 2", "tiny-moe"});
  check_bad_input(words("check --router-loss 0.1"), {"--router-loss", "experts"});
  check_bad_input(words("check --model tiny-moe --dp 3 --ep 2"), {"--ep 2 must divide", "is 3"});
  check_bad_input(words("check --tp 8 --dp 1024 --cp 1024 --pp 1024"), {"too large"});
  check_bad_input(words("generate --model tiny-moe --prompt-ids 1 --quantize 4"),
                  {"--quantize", "experts"});
  check_bad_input(words("check --model fixtures/models/deepseek_v3 --router-loss 0.1"),
                  {"--router-loss", "softmax"});
}

TEST_CASE("a run with experts resumes across every axis") {
  const ScratchFolder scratch;
  const Arguments start =
      words("train --model tiny-moe --batch 3 --seq 7 --dtype bf16 --router-loss 0.1");
  const Arguments save{"--save", scratch / "run"};
  const Arguments resume{"train", "--resume", scratch / "run"};
  run_json(start + save + words("--steps 1 --dp 3 --ep 3 --zero 3 --tp 2"));
  run_json(resume + save + words("--steps 2 --cp 4 --ep 2 --zero 2 --recompute"));
  const auto last = run_json(
      resume + words("--steps 3 --dp 2 --zero 3 --pp 2 --micro-batches 2 --schedule 1f1b"));
  CHECK(last.at("digest") == run_json(start + words("--steps 3")).at("digest"));
  check_bad_input(resume + words("--router-loss 0"), {"--router-loss 0.1"});
}

TEST_CASE("so do gpt-oss and DeepSeek-V3, whose correction bias is saved and never changes") {
  for (const std::string model : {"fixtures/models/gpt_oss", "fixtures/models/deepseek_v3"}) {
    CAPTURE(model);
    const ScratchFolder scratch;
    const Arguments start = words("train --batch 3 --seq 7 --dtype bf16 --model " + model);
    const std::string all = " --dp 2 --ep 2 --zero 3 --tp 2 --sp --pp 2";
    run_json(start + Arguments{"--save", scratch / "run"} + words("--steps 2" + all));
    const auto last =
        run_json(Arguments{"train", "--resume", scratch / "run"} + words("--steps 3 --cp 2"));
    CHECK(last.at("digest") == run_json(start + words("--steps 3")).at("digest"));
    CHECK(run_json(words(text("explain --seq 7 --model ", model, all))).at("ranks").size() == 8);
    const GoldenRun golden(text("--batch 3 --seq 7 --steps 2 --cp 2 --model ", model, all));
    run_json({"compare", golden.folder(), golden.folder(), "--require-all"});
    if (!has(model, "deepseek")) continue;
    const std::string bias = "model.layers.1.mlp.gate.e_score_correction_bias";
    CHECK(same_bits(read_safetensors(scratch / "run" / "model.safetensors").at(bias),
                    read_safetensors(model + "/model.safetensors").at(bias)));
    CHECK_FALSE(golden.read().contains(bias + ".updated"));
  }
}

// All logits are 0, so the bias decides. The first group is best, and the next two are tied.
TEST_CASE("a tie among groups may go either way, but a token cannot use both") {
  const std::string gate = "model.layers.1.mlp.gate.";
  const ScratchFolder model;
  Tensors weights = read_safetensors("fixtures/models/deepseek_v3/model.safetensors");
  weights.at(gate + "weight") = zeros({12, 16});
  weights.at(gate + "e_score_correction_bias") =
      Tensor({12}, {9, 2, 0, 6, 4, 0, 5, 5, 0, 8, 0, 0}) / 16;
  std::filesystem::copy("fixtures/models/deepseek_v3/config.json", model.path());
  write_safetensors(model / "model.safetensors", weights);
  const GoldenRun golden(words("--batch 1 --seq 3 --until forward --model") +
                         Arguments{model.path()});
  const auto passes = [&](const std::vector<double>& choice) {
    const Tensors dump{
        {gate + "output", golden.read().at(gate + "output")},
        {gate + "indices", broadcast_to(Tensor({3}, choice, DType::i64), {1, 3, 3})}};
    return run_program(golden.partial(dump) + words("--json")).json().at("verdict") != "fail";
  };
  CHECK(passes({0, 3, 4}));
  CHECK(passes({7, 6, 0}));
  CHECK_FALSE(passes({0, 3, 6}));
  CHECK_FALSE(passes({0, 3, 9}));
  CHECK_FALSE(passes({0, 1, 6}));
}

TEST_CASE("explain shows positions, experts, the bubble and the memory") {
  const auto result = run_json(words(
      "explain --model tiny-moe --seq 12 --cp 3 --ep 3 --pp 2 --micro-batches 3 --schedule 1f1b"));
  CHECK(result.at("bubble") == 0.25);  // (p - 1) / (m + p - 1)
  const auto& rank = result.at("ranks")[1];
  CHECK(rank.at("positions").dump() == "[[2,4],[8,10]]");
  std::string order;
  for (const auto& phase : rank.at("phases")) order += phase.at("phase").get<std::string>()[0];
  CHECK(order == "ffbfbbu");
  CHECK(rank.at("weights").back().at("slice")[0].dump() == "[[3,6]]");
  const std::int64_t kept = rank.at("parameter_bytes").get<std::int64_t>() +
                            rank.at("optimizer_bytes").get<std::int64_t>();
  CHECK(rank.at("at_peak").at("state") >= kept);
  CHECK(rank.at("peak_bytes") > rank.at("at_peak").at("state"));
}

TEST_CASE("the rank files of all axes pass, with tolerances and bit for bit") {
  const GoldenRun golden(mixture +
                         "--dtype bf16 --dropout 0.1 --router-loss 0.1 --tp 3 --sp --cp 2 --dp 2 "
                         "--ep 2 --zero 3 --micro-batches 2 --recompute");
  const Arguments compare{"compare", golden.folder(), golden.folder(), "--require-all"};
  run_json(compare);
  run_json(compare + words("--exact"));
  CHECK(golden.read("rank3.safetensors").at(experts + "gate_up_proj.grad").shape() ==
        Shape{4, 44, 64});
}

TEST_CASE("a choice passes in any order, and fails if it passes over a higher score") {
  const GoldenRun golden(mixture + "--dtype bf16");
  const Tensor right = golden.read().at(router + "indices");
  const Tensor first = slice(right, 2, {0, 1});
  CHECK(golden.cause(router + "indices",
                     take(right, 2, Tensor::from_vector({2}, std::vector<std::int64_t>{1, 0}))) ==
        "pass");
  for (const Tensor& second :
       {first, full(first.shape(), 8, DType::i64), full(first.shape(), -1, DType::i64)})
    CHECK(golden.cause(router + "indices", concatenate({first, second}, 2)) == "routing");
}

TEST_CASE("tokens may lie along one axis, and 3% too much in an expert's tensor fails") {
  const GoldenRun golden(mixture + "--dtype bf16");
  for (const std::string& name : {router + "output", router + "indices", experts + "output.grad"})
    CHECK(golden.cause(name, reshape(golden.read().at(name), {60, -1})) == "pass");
  for (const std::string& name : {router + "output", router + "weight.grad", experts + "output",
                                  experts + "gate_up_proj.grad", experts + "down_proj.grad"}) {
    CAPTURE(name);
    CHECK(golden.cause(name, golden.read().at(name) * 1.03) == "scaled");
  }
}

// Every token has three experts tied for its two places. The other run has the same experts in
// the opposite order, so from here it seems to break ties the other way.
TEST_CASE("a tie may go either way, whether or not the choice is dumped") {
  const Arguments job = words("--batch 2 --seq 8 --until backward --model");
  const GoldenRun source(job + words("tiny-moe --layers 1"));
  const auto reversed = [](const Tensor& x, int axis) { return take(x, axis, 7 - arange(8)); };
  const auto with_ties = [&](const ScratchFolder& folder, bool is_reversed) {
    Tensors weights = source.read("model/model.safetensors");
    Tensor& gate = weights.at(router + "weight");
    gate = slice(gate, 0, {0, 1}) * Tensor({8, 1}, {1, 1, 1, 0, 0, -1, -1, -1});
    for (auto& [name, weight] : weights) {
      if (is_reversed && name.find(".mlp.") != std::string::npos) weight = reversed(weight, 0);
    }
    std::filesystem::copy(source.folder() / "model/config.json", folder.path());
    write_safetensors(folder / "model.safetensors", weights);
    return job + Arguments{folder.path()};
  };
  const ScratchFolder ours;
  const ScratchFolder theirs;
  const GoldenRun golden(with_ties(ours, false));
  Tensors dump = GoldenRun(with_ties(theirs, true)).read();
  for (auto& [name, value] : dump) {
    if (name.ends_with(".indices")) value = 7 - value;
    if (name.starts_with(router + "output")) value = reversed(value, 2);
    if (name.starts_with(router + "weight") ||
        (name.starts_with(experts) && name.find("_proj") != std::string::npos))
      value = reversed(value, 0);
  }
  CHECK(any(not_equal(dump.at(experts + "output"), golden.read().at(experts + "output"))));
  run_json(golden.compare(dump) + words("--require-all"));
  const Tensor choice = dump.extract(router + "indices").mapped();
  const auto without_choice = run_json(golden.compare(dump), 1);
  CHECK(without_choice.at("verdict") == "inconclusive");
  CHECK(without_choice.at("gaps").dump().find("routers' indices") != std::string::npos);
  // The results must be those of the choice that the dump gives.
  dump[router + "indices"] = golden.read().at(router + "indices");
  CHECK(any(not_equal(choice, dump.at(router + "indices"))));
  CHECK(run_json(golden.compare(dump), 1).at("first").at("tensor") == experts + "output");
}

// golden --model fixtures/dumps/moe.json --batch 1 --seq 5 --cp 2 --ep 2 --router-loss 0.1 --until
// forward
TEST_CASE("a stored folder of format 4 opens") {
  const Arguments compare{"compare", "fixtures/golden-format-4", "fixtures/golden-format-4",
                          "--require-all"};
  run_json(compare);
  run_json(compare + words("--exact"));
}

}  // namespace
}  // namespace goldshard::test
