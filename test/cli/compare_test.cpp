// `golden` and `compare` as a user runs them. The dumps are PyTorch's, in bf16.

#include <doctest/doctest.h>

#include "cli/golden_run.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

const std::string golden = "fixtures/golden-format-1";
const std::string correct = "fixtures/dumps/correct";

// Rank 0 of the correct dump, with each name changed.
void write_renamed(const ScratchFolder& folder,
                   const std::function<std::string(const std::string&)>& rename) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, value] : read_safetensors(correct + "/rank0.safetensors"))
    tensors.emplace(rename(name), value);
  write_safetensors(folder / "rank0.safetensors", tensors);
}

TEST_CASE("a correct PyTorch run passes against a folder of format 1") {
  const auto result = run_json({"compare", golden, correct, "--require-all"});
  CHECK(result["verdict"] == "pass");
  CHECK(result["compared"].get<int>() > 100);
  CHECK(result["missing"].empty());
  CHECK(!result.contains("first"));

  CHECK(run_json({"compare", golden, correct, "--exact"}, 1)["first"]["cause"] == "rounding");
  CHECK(run_json({"compare", golden, correct, "--tolerance-scale", "0.01"}, 1)["verdict"] ==
        "fail");
}

TEST_CASE("bugs in PyTorch runs are found and named") {
  for (const auto& [cause, tensor] : std::map<std::string, std::string>{
           {"bias-per-rank", "model.layers.0.self_attn.o_proj.output"},
           {"mean-of-means", "loss"},
           {"missing-reduce", "model.norm.output.grad"}}) {
    const auto first = run_json({"compare", golden, "fixtures/dumps/" + cause}, 1)["first"];
    CHECK(first["tensor"] == tensor);
    CHECK(first["cause"] == cause);
    CHECK(first["rank"] == 0);
    CHECK(first["error"].get<double>() > first["tolerance"].get<double>());
  }
  const Outcome outcome = run_program({"compare", golden, "fixtures/dumps/bias-per-rank"});
  CHECK(has(outcome.out, "each of the 2 tensor ranks adds the bias before the reduce"));
}

TEST_CASE("golden writes the values of the kept folder again") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "golden";
  run_json(words("golden --tp 2 --dp 2 --dtype bf16 --batch 4 --seq 8 --model") +
           Arguments{golden + "/model", "--out", folder});
  CHECK(run_json({"compare", golden, folder, "--exact", "--require-all"})["verdict"] == "pass");
}

TEST_CASE("golden replaces only a golden folder") {
  const ScratchFolder scratch;
  scratch.write("notes.txt", "mine");
  check_bad_input({"golden", "--out", scratch.path()}, {scratch.path()});
  CHECK(scratch.names() == std::vector<std::string>{"notes.txt"});
}

TEST_CASE("golden writes no folder for a run that diverged") {
  const ScratchFolder scratch;
  const Outcome outcome = run_program(words("golden --batch 2 --seq 4 --steps 3 --lr 1e30") +
                                      Arguments{"--out", scratch / "golden"});
  CHECK(outcome.status == 3);
  CHECK(has(outcome.err, "infinite or NaN"));
  CHECK(scratch.names().empty());
}

TEST_CASE("what is missing is listed, and fails under --require-all") {
  const ScratchFolder dump;
  write_renamed(dump, [](const std::string& name) { return name == "loss" ? "my_loss" : name; });
  const auto result = run_json({"compare", golden, dump.path(), "--partial"});
  CHECK(result["missing"] == nlohmann::json::array({"loss"}));
  CHECK(result["unknown"] == nlohmann::json::array({"my_loss"}));
  CHECK(result["missing_ranks"] == nlohmann::json::array({1, 2, 3}));
  CHECK(result["incomplete"][0] == "input_ids");
  CHECK(run_json({"compare", golden, dump.path(), "--require-all"}, 1)["first"]["cause"] ==
        "missing");
}

TEST_CASE("results under other names are refused") {
  const ScratchFolder dump;
  const auto check_renamed = [&](const std::string& part, const std::string& expected) {
    write_renamed(dump,
                  [&](const std::string& name) { return has(name, part) ? name + "2" : name; });
    check_bad_input({"compare", golden, dump.path()}, {expected, part, "manifest.json"});
  };
  check_renamed(".weight.grad", "lm_head.weight.grad");
  check_renamed("down_proj.weight.updated", "down_proj.weight.updated");
  check_renamed("logits", "logits, logits.grad");
}

TEST_CASE("a subset passes beside tensors that hide no result, and its last line says how little") {
  const GoldenRun run("--model fixtures/dumps/gpt2.json --batch 3 --seq 5");
  const Tensors all = run.read();
  const Tensor& tied = all.at("transformer.wte.weight.grad");
  Tensors dump{{"loss", all.at("loss")},
               {"step", ones({})},
               {"attention_mask", all.at("labels")},
               {"lm_head.weight.grad", tied}};
  check_bad_input(run.compare(dump), {"transformer.wte.weight.grad", "\"lm_head.weight.grad\""});
  dump.emplace("transformer.wte.weight.grad", tied);
  const Outcome outcome = run_program(run.partial(dump));
  CHECK(outcome.status == 0);
  CHECK(outcome.out.ends_with("only 2 of the folder's " + std::to_string(all.size()) +
                              " tensors could be judged.\n"));
  CHECK(run_program(run.compare(all)).out.ends_with("The coverage is 100%.\n"));
}

TEST_CASE("a comparison that cannot fit in memory is refused") {
  const GoldenRun run("--model fixtures/dumps/llama.json --batch 24 --seq 128");
  const Arguments limited = run.compare(run.read()) + words("--memory-limit 0.05");
  check_bad_input(limited, {"needs about", "--memory-limit"});
  run_json(limited + Arguments{"--exact"});
}

TEST_CASE("comparing nothing is an error that suggests the prefix") {
  const ScratchFolder dump;
  check_bad_input({"compare", golden, dump.path()}, {"has no rank files"});
  check_bad_input({"compare", correct, golden}, {"is not a golden folder"});
  write_renamed(dump, [](const std::string& name) { return "module._orig_mod." + name; });
  check_bad_input({"compare", golden, dump.path()},
                  {"nothing to compare", "\"module._orig_mod.\""});
  dump.write("rank1.safetensors", "cut short");
  check_bad_input({"compare", golden, dump.path()}, {"rank1.safetensors"});
}

TEST_CASE("a damaged or newer manifest is refused") {
  const ScratchFolder copy;
  fs::copy(golden, copy.path(), fs::copy_options::recursive);
  const auto with = [&](const char* pointer, const nlohmann::json& value, const char* words) {
    nlohmann::json manifest = nlohmann::json::parse(contents_of(golden + "/manifest.json"));
    manifest[nlohmann::json::json_pointer(pointer)] = value;
    copy.write("manifest.json", manifest.dump());
    check_bad_input({"compare", copy.path(), correct}, {words});
  };
  with("/format", 5, "has format 5");
  with("/options/until", "noon", "until must be");
  with("/options/tp", 0, "tp needs a whole number");
  with("/options/tp", 3, "4 slices for 6 ranks");
  with("/options/lr", "fast", "manifest.json");
  with("/tensors/5/name", "other", "disagree");
}

TEST_CASE("the page has the chart and the heat map, and names stay text in it") {
  const ScratchFolder dump;
  fs::copy("fixtures/dumps/bias-per-rank", dump.path());
  auto tensors = read_safetensors(dump / "rank0.safetensors");
  tensors.emplace("<script>x</script>", zeros({1}));
  write_safetensors(dump / "rank0.safetensors", tensors);
  run_json({"compare", golden, dump.path(), "--html", dump / "report.html"}, 1);
  const std::string page = contents_of(dump / "report.html");
  CHECK(has(page, "&#60;script&#62;x"));
  CHECK(!has(page, "<script"));
  CHECK(has(page, "<circle class=\"fail\""));
  CHECK(has(page, "<line class=\"edge\""));
  CHECK(has(page, ">ranks 0, 1</text>"));
  CHECK(page.find("The tensors that fail") < page.find("<circle"));
  CHECK(has(page, "<dt>resolution<dd>"));
}

}  // namespace
}  // namespace goldshard::test
