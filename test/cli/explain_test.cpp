#include <doctest/doctest.h>

#include <fstream>
#include <map>

#include <goldshard/core/shape.hpp>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

using nlohmann::json;

// The built-in models have 3 layers of width 64.
constexpr int activation_bytes = 4 * 12 * 64 * 4;

Arguments explain(const std::string& options) {
  return words("explain --batch 4 --seq 12 " + options);
}

// "all_reduce tp model.norm.output.grad", for each call of a phase.
std::vector<std::string> calls_of(const json& phase) {
  std::vector<std::string> calls;
  for (const json& call : phase.at("calls")) {
    calls.push_back(call.at("call").get<std::string>() + " " + call.at("group").get<std::string>() +
                    " " + call.at("for").get<std::string>());
  }
  return calls;
}

json weight_of(const json& rank, const std::string& name) {
  for (const json& weight : rank.at("weights")) {
    if (weight.at("name") == name) return weight;
  }
  throw std::runtime_error("the rank lacks " + name);
}

std::size_t occurrences(const std::string& all, const std::string& part) {
  std::size_t count = 0;
  for (auto at = all.find(part); at != std::string::npos; at = all.find(part, at + 1)) ++count;
  return count;
}

TEST_CASE("explain finds Megatron's four all-reduces in each block") {
  const json phases = run_json(explain("--model tiny-gpt2 --tp 4")).at("ranks")[1].at("phases");
  std::vector<std::string> forward{"all_reduce tp transformer.wte.output"};
  std::vector<std::string> backward{"all_reduce tp transformer.ln_f.output.grad"};
  for (int layer = 0; layer < 3; ++layer) {
    const std::string block = "all_reduce tp transformer.h.";
    for (const char* name : {".attn.c_proj.output", ".mlp.c_proj.output"})
      forward.push_back(block + std::to_string(layer) + name);
    for (const char* name : {".ln_2.output.grad", ".ln_1.output.grad"})
      backward.push_back(block + std::to_string(2 - layer) + name);
  }
  for (const char* name : {"largest logit", "softmax denominator", "target logit"})
    forward.push_back(std::string("all_reduce tp ") + name);

  REQUIRE(phases.size() == 3);
  CHECK(calls_of(phases[0]) == forward);
  CHECK(calls_of(phases[1]) == backward);
  CHECK(calls_of(phases[2]) == std::vector<std::string>{"all_reduce tp grad_norm"});
  for (const json& call : phases[1].at("calls"))
    CHECK(call.at("sent_bytes") == 2 * activation_bytes * 3 / 4);
}

TEST_CASE("explain does not mix up the calls of two groups that have the same number") {
  const json ranks =
      run_json(explain("--model tiny-moe --tp 2 --sp --cp 2 --dp 2 --ep 2")).at("ranks");
  int over_context = 0;
  for (const std::string& call : calls_of(ranks[0].at("phases")[1])) {
    if (!call.starts_with("reduce_scatter cp ")) continue;
    CHECK(call.ends_with(over_context++ % 2 == 0 ? "v_proj.output.grad" : "k_proj.output.grad"));
  }
  CHECK(over_context > 2);
}

TEST_CASE("explain names the gathers of sequence parallelism and of shared kv heads") {
  const json phases = run_json(explain("--tp 4 --sp")).at("ranks")[1].at("phases");
  const auto six_after_the_first = [](const json& phase) {
    const auto calls = calls_of(phase);
    REQUIRE(calls.size() > 7);
    return std::vector(calls.begin() + 1, calls.begin() + 7);
  };
  CHECK(six_after_the_first(phases[0]) ==
        std::vector<std::string>{"all_gather tp model.layers.0.input_layernorm.output",
                                 "all_gather tp model.layers.0.self_attn.k_proj.output",
                                 "all_gather tp model.layers.0.self_attn.v_proj.output",
                                 "reduce_scatter tp model.layers.0.self_attn.o_proj.output",
                                 "all_gather tp model.layers.0.post_attention_layernorm.output",
                                 "reduce_scatter tp model.layers.0.mlp.down_proj.output"});
  CHECK(six_after_the_first(phases[1]) ==
        std::vector<std::string>{
            "all_gather tp model.layers.2.mlp.down_proj.output.grad",
            "reduce_scatter tp model.layers.2.post_attention_layernorm.output.grad",
            "all_gather tp model.layers.2.self_attn.o_proj.output.grad",
            "reduce_scatter tp model.layers.2.self_attn.v_proj.output.grad",
            "reduce_scatter tp model.layers.2.self_attn.k_proj.output.grad",
            "reduce_scatter tp model.layers.2.input_layernorm.output.grad"});
}

TEST_CASE("explain names the gradients that are added inside experts and latent attention") {
  const auto backward = [](const std::string& options) {
    const json ranks = run_json(explain("--tp 2 --model fixtures/models/" + options)).at("ranks");
    std::string all;
    for (const std::string& call : calls_of(ranks[0].at("phases")[1])) all.append(call).append(";");
    return all;
  };
  for (const std::string layout : {"", " --sp", " --cp 2 --ep 2"}) {
    CAPTURE(layout);
    const std::string experts = "all_reduce tp model.layers.1.mlp.experts.grad;";
    CHECK(occurrences(backward("gpt_oss" + layout), experts) == 1);
    const std::string calls = backward("deepseek_v3" + layout);
    CHECK(occurrences(calls, experts) == 1);
    CHECK(occurrences(calls,
                      "all_reduce tp model.layers.1.self_attn.kv_a_proj_with_mqa.output.grad;") ==
          1);
    CHECK(occurrences(calls, "kv_b_proj.output.grad") == (layout.ends_with("2") ? 4 : 0));
  }
}

TEST_CASE("explain adds no call of its own where column layers read a block's input") {
  for (const std::string layout : {"--recompute", "--pp 2"}) {
    const std::string options = "--model fixtures/models/olmo2 --tp 2 " + layout;
    const json run = run_json(explain(options)).at("ranks").back();
    const json counted = run_json(explain(options + " --count")).at("ranks").back();
    CHECK(run.at("sent_bytes") == counted.at("sent_bytes"));
    for (const std::string& call : calls_of(run.at("phases")[1])) CHECK(!call.ends_with(" "));
  }
}

TEST_CASE("explain gives each rank's slices") {
  const json ranks = run_json(explain("--model tiny-gpt2 --tp 3 --dp 2")).at("ranks");
  REQUIRE(ranks.size() == 6);
  const json& rank = ranks[5];
  CHECK(rank.at("tp_index") == 2);
  CHECK(rank.at("dp_index") == 1);
  CHECK(rank.at("samples") == json{2, 4});
  // The last two of eight heads, from each of q, k and v; and ZeRO-1's second half of the rows.
  const json fused = weight_of(rank, "transformer.h.1.attn.c_attn.weight");
  CHECK(fused.at("shape") == json{64, 192});
  CHECK(fused.at("slice").dump() == "[[[0,64]],[[48,64],[112,128],[176,192]]]");
  CHECK(fused.at("optimizer_slice").dump() == "[[[32,64]],[[48,64],[112,128],[176,192]]]");
}

TEST_CASE("explain lists every byte that check counts") {
  for (const std::string layout :
       {"--tp 3 --sp --dp 2 --dtype bf16", "--model tiny-gpt2 --pp 4 --micro-batches 5",
        "--tp 2 --dp 2 --zero 0 --reduction rounded"}) {
    CAPTURE(layout);
    const json ranks = run_json(explain(layout)).at("ranks");
    const int status = layout.ends_with("rounded") ? 1 : 0;
    const json checked =
        run_json(words("check --steps 1 --batch 4 --seq 12 " + layout), status).at("ranks");
    REQUIRE(ranks.size() == checked.size());
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      for (const char* key : {"parameter_bytes", "optimizer_bytes", "matmul_flops", "sent_bytes"})
        CHECK(ranks[i].at(key) == checked[i].at(key));
      std::int64_t listed = 0;
      for (const json& phase : ranks[i].at("phases")) {
        for (const json& call : phase.at("calls")) {
          listed += call.at("sent_bytes").get<std::int64_t>();
          CHECK(call.at("for") != "");
        }
      }
      CHECK(listed == checked[i].at("sent_bytes"));
    }
  }
}

TEST_CASE("explain's estimate of memory is the one that train is held to") {
  const double gib = run_json(explain("--dp 2")).at("estimated_peak_bytes").get<double>() / 0x1p30;
  const Arguments train = words("train --steps 1 --batch 4 --seq 12 --dp 2 --memory-limit");
  CHECK(run_program(train + Arguments{std::to_string(gib * 1.01)}).status == 0);
  CHECK(run_program(train + Arguments{std::to_string(gib * 0.99)}).status == 2);
}

TEST_CASE("explain prints layers and micro-batches that are alike once") {
  const Outcome outcome = run_program(explain("--tp 2 --micro-batches 4"));
  REQUIRE(outcome.status == 0);
  CHECK(occurrences(outcome.out, "mlp.down_proj.weight") == 1);
  CHECK(occurrences(outcome.out, "mlp.down_proj.output") == 1);
  CHECK(occurrences(outcome.out, "model.layers.0 to 2, each") == 2);
  CHECK(occurrences(outcome.out, "model.layers.2 to 0, each") == 1);
  CHECK(occurrences(outcome.out, "forward 0 to 3, each") == 1);
  CHECK(occurrences(outcome.out, "F0 B0 F1 B1 F2 B2 F3 B3 update") == 1);
}

TEST_CASE("explain says when there is nothing to hold, to send or to update") {
  CHECK(occurrences(run_program(explain("")).out, "Rank 0 does not communicate") == 1);
  CHECK(occurrences(run_program(explain("--pp 5")).out, "no weights") == 1);
  const Arguments overflow = explain("--dtype f16 --dp 2 --loss-scale 1073741824");
  CHECK(occurrences(run_program(overflow).out, "overflowed") == 1);
  CHECK(run_json(overflow).at("skipped") == true);
}

TEST_CASE("explain --trace writes a pipeline's timeline, with a track for each rank") {
  const ScratchFolder folder;
  const auto path = folder / "step.json";
  REQUIRE(
      run_program(explain("--tp 2 --pp 2 --micro-batches 2 --trace") + Arguments{path}).status ==
      0);
  const json trace = json::parse(std::ifstream(path));

  std::map<int, std::string> tracks;
  std::map<int, std::map<std::string, Range>> phases;
  std::map<int, std::vector<Range>> slices;
  for (const json& event : trace.at("traceEvents")) {
    const int track = event.at("tid").get<int>() - 1000;
    if (event.at("name") == "thread_name") tracks[track] = event.at("args").at("name");
    if (event.at("ph") != "X") continue;
    const std::int64_t start = event.at("ts");
    const Range time{start, start + event.at("dur").get<std::int64_t>()};
    CHECK((0 <= time.begin && time.begin <= time.end));
    if (event.at("cat") == "compute") phases[track][event.at("name")] = time;
    slices[track].push_back(time);
  }
  REQUIRE(tracks.size() == 4);
  CHECK(tracks.at(3) == "rank 3 (tp 1, dp 0, pp 1)");
  // Activations go down the stages, and their gradients come back.
  CHECK(phases[0].at("forward 1").end <= phases[2].at("forward 1").begin);
  CHECK(phases[2].at("forward 1").end <= phases[2].at("backward 1").begin);
  CHECK(phases[2].at("backward 0").end <= phases[0].at("backward 0").begin);
  CHECK(phases[0].at("backward 0").end <= phases[0].at("update").begin);

  // Viewers drop a slice that starts inside another and ends outside it.
  int straddling = 0;
  for (const auto& [track, times] : slices) {
    CHECK(times.size() > phases[track].size());
    for (const Range a : times) {
      for (const Range b : times)
        straddling += a.begin < b.begin && b.begin < a.end && a.end < b.end;
    }
  }
  CHECK(straddling == 0);
}

TEST_CASE("explain --count needs only a config, and prints a run's figures") {
  const ScratchFolder folder;
  std::filesystem::copy_file("fixtures/models/llama/config.json", folder / "config.json");
  const std::string layout = "--tp 2 --cp 2 --pp 2 --zero 3 --model ";
  const json run = run_json(explain(layout + "fixtures/models/llama"));
  const Arguments count = explain("--count --tflops 1e-3 " + layout) + Arguments{folder / ""};
  const json counted = run_json(count);
  CHECK(counted.at("bubble") == run.at("bubble"));
  double parts = 0;
  for (const json& seconds : counted.at("time").at("seconds")) parts += seconds.get<double>();
  CHECK(counted.at("time").at("serial").get<double>() / parts == doctest::Approx(1));
  for (int rank = 0; rank < 8; ++rank) {
    for (const char* key : {"positions", "parameter_bytes", "matmul_flops", "sent_bytes"})
      CHECK(counted.at("ranks").at(rank).at(key) == run.at("ranks").at(rank).at(key));
  }
  const std::string report = run_program(count).out;
  CHECK(occurrences(report, "cp 0") == 2);
  CHECK(occurrences(report, "assume") == 0);
  CHECK(occurrences(run_program(explain("--count --model tiny-moe --dp 2 --ep 2")).out,
                    "assume that routing is even") == 1);
}

TEST_CASE("explain --html draws a run and a count alike") {
  const ScratchFolder folder;
  for (const std::string mode : {"", "--count "}) {
    const auto path = folder / "step.html";
    REQUIRE(run_program(explain(mode + "--dp 2 --pp 2 --micro-batches 2 --html") + Arguments{path})
                .status == 0);
    std::string page;
    std::getline(std::ifstream(path), page, '\0');
    for (const std::string id : {"ranks", "tokens", "weights", "optimizer", "memory", "pipeline"})
      CHECK(occurrences(page, "<svg id=\"" + id) == 1);
    CHECK(occurrences(page, ">B1</text>") == 2);
    // Rank 3 is in the grid, and updates half of each of the last block's seven matrices.
    CHECK(occurrences(page, ">3</text>") == 8);
  }
}

TEST_CASE("explain refuses bad input, and leaves no timeline") {
  const ScratchFolder folder;
  check_bad_input(explain("--trace") + Arguments{folder / "absent" / "step.json"}, {"absent"});
  check_bad_input(explain("--tp 9 --trace") + Arguments{folder / "step.json"}, {"--tp 9"});
  check_bad_input(explain("--steps 2"), {"--steps"});
  check_bad_input(explain("--count --trace") + Arguments{folder / "step.json"}, {"--count"});
  check_bad_input(explain("--tflops 100"), {"needs --count"});
  check_bad_input(explain("--count --link 100"), {"--tflops"});
  check_bad_input(explain("--count --dp 1024 --pp 1024"), {"1048576 ranks"});
  check_bad_input(words("explain --count --batch 16777216 --seq 16777216"), {"too large to count"});
  CHECK(!std::filesystem::exists(folder / "step.json"));
}

}  // namespace
}  // namespace goldshard::test
