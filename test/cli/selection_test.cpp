// Golden folders that hold a part of a step.

#include "cli/golden_run.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

const std::string job = "--model fixtures/dumps/llama.json --batch 2 --seq 6 ";

void check_part_of(const Tensors& part, const Tensors& whole) {
  for (const auto& entry : part)
    CHECK_MESSAGE(same_bits(entry.second, whole.at(entry.first)), entry.first);
}

TEST_CASE("--until stops the step, and what it writes has the whole step's bits") {
  for (const char* options :
       {"--dtype bf16", "--dtype f16 --steps 2", "--pp 2 --tp 2 --dropout 0.1"}) {
    INFO(std::string(options));
    const GoldenRun whole(job + options);
    for (const std::string until : {"forward", "backward"}) {
      const GoldenRun golden(std::string(job).append(options).append(" --until ").append(until));
      const Tensors part = golden.read();
      check_part_of(part, whole.read());
      check_part_of(golden.read("rank0.safetensors"), whole.read("rank0.safetensors"));
      CHECK(part.contains("loss"));
      CHECK(part.contains("grad_norm") == (until == "backward"));
      CHECK(!part.contains("model.norm.weight.updated"));
      CHECK(
          run_json({"compare", golden.folder(), golden.folder(), "--require-all"}).at("coverage") ==
          1);
      run_json({"compare", golden.folder(), whole.folder()});
    }
  }
}

TEST_CASE("--only writes what matches, and the nearest tensors that it is computed from") {
  const std::string module = "model.layers.0.mlp.down_proj";
  const GoldenRun whole(job + "--tp 2");
  const GoldenRun golden(job + "--tp 2 --only *0.mlp.down_proj.weight.grad");
  Tensors part = golden.read();
  check_part_of(part, whole.read());
  for (const char* ending : {".weight.grad", ".input", ".output.grad"})
    CHECK(part.contains(module + ending));
  for (const std::string& name :
       {module + ".weight", module + ".input.grad", std::string("logits")})
    CHECK(!part.contains(name));

  const auto result = run_json(golden.partial(part));
  for (const auto& tensor : result.at("tensors")) {
    if (tensor.at("tensor") == module + ".weight.grad") CHECK(tensor.at("weak") == false);
  }
  CHECK(golden.cause(module + ".weight.grad", part.at(module + ".weight.grad") * 2) == "scaled");
  // A dump of more than the folder holds is no sign of wrong names.
  part = whole.read();
  part.erase(module + ".input");
  run_json(golden.partial(part));
  part.erase(module + ".weight.grad");
  check_bad_input(golden.compare(part), {"has none of the tensors"});
}

TEST_CASE("any one tensor can be judged alone, and its fault is named") {
  const Tensors whole = GoldenRun(job).read();
  for (const char* name :
       {"loss", "grad_norm", "logits.grad", "model.norm.weight", "model.norm.weight.updated",
        "model.layers.0.self_attn.k_proj.output.grad"}) {
    INFO(std::string(name));
    const GoldenRun golden(job + "--tp 2 --dp 2 --only " + name);
    // A weight is only what the step starts from.
    run_json(golden.partial({{name, whole.at(name)}}),
             name == std::string("model.norm.weight") ? 1 : 0);
    CHECK(run_json(golden.compare({{name, whole.at(name) * 5}}), 1).at("first").at("tensor") ==
          name);
  }
}

TEST_CASE("a pattern that matches nothing is refused, and no folder is left") {
  const ScratchFolder scratch;
  const Arguments golden = words("golden " + job) + Arguments{"--out", scratch / "golden"};
  check_bad_input(golden + words("--only loss,mlp"), {"--only \"mlp\" matches no tensor"});
  check_bad_input(golden + words("--until forward --only *.grad"), {"--until"});
  CHECK(fs::is_empty(scratch.path()));
}

TEST_CASE("the file of the only rank is the dense file, stored once") {
  const GoldenRun golden(job);
  CHECK(
      fs::equivalent(golden.folder() / "dense.safetensors", golden.folder() / "rank0.safetensors"));
  const GoldenRun in_parts(job + "--micro-batches 2");
  CHECK(in_parts.read("rank0.safetensors").size() == golden.read().size());
  check_part_of(in_parts.read("rank0.safetensors"), golden.read());
}

// golden --model fixtures/dumps/gpt2.json --batch 2 --seq 4 --until backward --only '*c_fc.*.grad'
TEST_CASE("a stored folder of format 3 opens") {
  const ScratchFolder dump;
  const std::string stored = "fixtures/golden-format-3";
  fs::copy(stored + "/dense.safetensors", dump / "rank0.safetensors");
  run_json({"compare", stored, dump.path(), "--require-all"});
}

}  // namespace
}  // namespace goldshard::test
