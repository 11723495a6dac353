// `compare` passes only what it has been shown.

#include <cmath>
#include <regex>

#include <goldshard/goldshard.hpp>

#include "cli/golden_run.hpp"
#include "core/text.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard::test {
namespace {

const std::string small = "--layers 1 --batch 2 --seq 8 ";

// The verdict, and a failure's tensor and cause.
std::string outcome(const Arguments& command, const std::string& more = "") {
  const Outcome done = run_program(command + words("--json " + more));
  const nlohmann::json result = done.json();
  CHECK(done.status == (result.at("verdict") == "pass" ? 0 : 1));
  if (result.at("verdict") != "fail") return result.at("verdict");
  return text(result["first"]["tensor"].get<std::string>(), ": ",
              result["first"]["cause"].get<std::string>());
}

std::vector<Tensors> ranks_of(const GoldenRun& run, int count,
                              const std::function<bool(const std::string&, int)>& drop = {}) {
  std::vector<Tensors> ranks;
  for (int rank = 0; rank < count; ++rank) {
    Tensors& own = ranks.emplace_back(run.read(text("rank", rank, ".safetensors")));
    std::erase_if(own, [&](const auto& entry) { return drop && drop(entry.first, rank); });
  }
  return ranks;
}

bool is_activation(const std::string& name) {
  return std::regex_search(name, std::regex(R"(\.(in|out)put(\.grad)?$)"));
}

TEST_CASE("new weights alone do not show a 16-bit step with experts") {
  for (const std::string dtype : {"f32", "bf16"}) {
    const GoldenRun run(text(small, "--model tiny-moe --dtype ", dtype));
    Tensors dump = run.read();
    std::erase_if(dump, [](const auto& entry) { return !entry.first.ends_with(".updated"); });
    CHECK(outcome(run.compare(dump)) == (dtype == "f32" ? "pass" : "inconclusive"));
  }
}

TEST_CASE("zero gradients do not pass where the tolerance is wider than the values") {
  for (const char* options :
       {"--linear-format nvfp4", "--model tiny-moe --dtype bf16", "--harsh --dtype bf16"}) {
    CAPTURE(options);
    const GoldenRun run(std::string(options) + " --until backward");
    const Tensors whole = run.read();
    Tensors dump{{"loss", whole.at("loss")}};
    for (const auto& [name, weight] : run.read("model/model.safetensors"))
      dump[name + ".grad"] = whole.at(name + ".grad") * (name.starts_with("model.layers") ? 0 : 1);
    CHECK(outcome(run.compare(dump)) == "inconclusive");
    CHECK(outcome(run.compare(dump), "--partial") == "inconclusive");
    CHECK(run_program(run.compare(dump)).out.find("dump the modules' outputs") !=
          std::string::npos);
    CHECK(outcome(run.compare(whole)) == "pass");
  }
}

TEST_CASE("a key bias, whose gradient is zero, does not keep a dump from passing") {
  const ScratchFolder scratch;
  const auto config = scratch.write("config.json", R"({"model_type": "smollm3", "vocab_size": 40,
    "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "attention_bias": true, "no_rope_layers": [0], "pad_token_id": 0})");
  const std::string bias = "model.layers.0.self_attn.k_proj.bias";
  for (const char* dtype : {"f32", "bf16"}) {
    const GoldenRun run(Arguments{"--model", config, "--dtype", dtype});
    const auto few =
        ranks_of(run, 1, [](const std::string& name, int) { return is_activation(name); });
    CHECK(outcome(run.compare(run.read())) == "pass");
    CHECK(outcome(run.compare(few[0])) == "pass");
    Tensors wrong = few[0];
    wrong[bias + ".grad"] = wrong.at("model.layers.0.self_attn.v_proj.bias.grad");
    CHECK(outcome(run.compare(wrong)).starts_with(bias + ".grad: "));
  }
}

TEST_CASE("the ranks must be complete, and so must each kind of a parameter's tensors") {
  const auto outcomes = [](int count, const std::function<bool(const std::string&, int)>& drop) {
    const GoldenRun run(small + "--tp 2 --dp 2");
    const Arguments command = run.compare_ranks(ranks_of(run, count, drop));
    return outcome(command) + ", " + outcome(command, "--partial");
  };
  const std::string lacking = "inconclusive, pass";
  CHECK(outcomes(1, {}) == lacking);
  CHECK(outcomes(4, [](auto& name, int) { return name == "model.norm.weight.grad"; }) == lacking);
  CHECK(outcomes(4, [](auto& name, int) { return name == "lm_head.weight.updated"; }) == lacking);
  CHECK(outcomes(4, [](auto& name, int) { return name.ends_with(".exp_avg_sq"); }) == lacking);
  CHECK(outcomes(4, [](auto& name, int rank) { return rank == 3 && name != "labels"; }) == lacking);
  CHECK(outcomes(4, [](auto& name, int rank) {
          return rank == 2 && name.ends_with("weight.grad");
        }) == lacking);

  CHECK(outcomes(4, [](auto& name, int) { return is_activation(name); }) == "pass, pass");
  CHECK(outcomes(4, [](auto& name, int) { return name != "loss"; }) == "pass, pass");
  CHECK(outcomes(4, [](auto& name, int) { return name.find(".exp_avg") != std::string::npos; }) ==
        "pass, pass");
  for (const char* given : {"input_ids", ".weight"}) {
    CHECK(outcomes(4, [=](auto& name, int) { return !name.ends_with(given); }) ==
          "inconclusive, inconclusive");
  }
}

TEST_CASE("data-parallel replicas must have equal bits, and tensor ranks need not") {
  for (const std::string name : {"model.norm.weight.grad", "model.norm.weight.updated"}) {
    for (const std::string axis : {"dp", "cp", "tp"}) {
      const GoldenRun run(text(small, "--", axis, " 2"));
      std::vector<Tensors> ranks = ranks_of(run, 2);
      std::vector<float> values = ranks[1].at(name).to_vector<float>();
      values[3] = std::nextafter(values[3], 0.0F);
      ranks[1][name] = Tensor::from_vector(ranks[0].at(name).shape(), values);
      CHECK(outcome(run.compare_ranks(ranks)) ==
            (axis == "tp" ? "pass" : name + ": replicas-differ"));
    }
  }
}

TEST_CASE("a 16-bit sum over tokens is granted up to 5%, and beyond that only if it is allowed") {
  const GoldenRun run("--layers 1 --dtype bf16 --until backward --batch 16 --seq 32");
  const std::string name = "model.norm.weight.grad";
  const Tensor right = run.read().at(name);
  const Tensor signs = select(less(uniform(right.shape(), {.seed = 1}), 0.5), 1, -ones({}));
  CHECK(run.cause(name, right + right * signs * 0.03) == "pass");
  CHECK(run.cause(name, right + right * signs * 0.055) == "unknown");

  const Tensor ids = random_integers({32, 64}, 2, {});
  const GoldenRun same("--layers 1 --dtype bf16 --until backward", {{"input_ids", ids}});
  Tensors dump = same.read();
  Tensor& table = dump.at("model.embed_tokens.weight.grad");
  const Tensor dy = dump.at("model.embed_tokens.output.grad");
  for (const double id : {0, 1}) {
    const Tensor total =
        NarrowAccumulator{DType::bf16}.sum_of_rows(select(equal(unsqueeze(ids, -1), id), dy, 0));
    table = select(equal(unsqueeze(arange(table.size(0)), 1), id), total, table);
  }
  dump.erase("grad_norm");
  CHECK(outcome(same.compare(dump)) == "model.embed_tokens.weight.grad: narrow-accumulator");
  CHECK(run_program(same.compare(dump)).out.find("--allow narrow-accumulator") !=
        std::string::npos);
  CHECK(outcome(same.compare(dump), "--allow narrow-accumulator") == "pass");
  table = table * 0;
  CHECK(outcome(same.compare(dump), "--allow narrow-accumulator") != "pass");
}

TEST_CASE("--allow tf32 accepts TF32, and neither bf16 operands nor 1%") {
  const GoldenRun run(small + "--until forward");
  const std::string layer = "lm_head";
  const Tensors whole = run.read();
  const auto with = [&](const NarrowOperands& narrow, double factor = 1) {
    const Tensor y = matmul(narrow.apply(whole.at(layer + ".input")),
                            transpose(narrow.apply(whole.at(layer + ".weight"))));
    return run.compare({{layer + ".input", whole.at(layer + ".input")}, {"logits", y * factor}});
  };
  const std::vector<NarrowOperands> ways = NarrowOperands::likely_for(DType::f32);
  for (const NarrowOperands& narrow : ways) {
    CHECK(outcome(with(narrow)) == text("logits: ", narrow.cause));
    CHECK(outcome(with(narrow), text("--allow ", narrow.cause)) == "pass");
  }
  CHECK(outcome(with(ways.back()), "--allow tf32") != "pass");
  CHECK(outcome(with(ways[0], 1.01), "--allow tf32") == "logits: scaled");
  check_bad_input(with(ways[0]) + words("--allow tf16"), {"--allow", "tf32", "tf16"});
}

TEST_CASE("op's memory estimate counts the result") {
  const ScratchFolder scratch;
  const std::map<std::string, Tensors> calls{
      {"embedding", {{"weight", zeros({4, 4096})}, {"ids", zeros({16384}, DType::i64)}}},
      {"matmul", {{"a", zeros({1024, 256, 1})}, {"b", zeros({1024, 1, 256})}}}};
  for (const auto& [op, inputs] : calls) {
    write_safetensors(scratch / "in.safetensors", inputs);
    check_bad_input({"op", op, "--in", scratch / "in.safetensors", "--out",
                     scratch / "out.safetensors", "--memory-limit", "0.2"},
                    {"memory"});
  }
}

}  // namespace
}  // namespace goldshard::test
