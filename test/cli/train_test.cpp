#include <doctest/doctest.h>

#include <csignal>
#include <numeric>

#include "cli/program.hpp"
#include "io/safetensors.hpp"
#include "train/digest.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

Arguments train(const std::string& options) {
  return words("train --batch 3 --seq 8 " + options);
}

Arguments resume(const fs::path& folder, const std::string& options = "") {
  return words("train " + options) + Arguments{"--resume", folder};
}

Arguments save_to(const fs::path& folder) {
  return {"--save", folder};
}

std::string some_text() {
  std::string text;
  for (int i = 0; i < 200; ++i) text += std::to_string(i) + " green bottles hang on the wall. ";
  return text;
}

TEST_CASE("stopping twice and resuming under other layouts gives the unbroken dense run") {
  for (const std::string recipe :
       {"--dropout 0.1 --seed 7 --lr 0.01", "--model tiny-gpt2 --dtype f16 --loss-scale 4194304"}) {
    CAPTURE(recipe);
    const ScratchFolder scratch;
    const fs::path run = scratch / "run";
    const Arguments start = train(recipe) + Arguments{"--text", scratch.write("text", some_text())};
    const auto unbroken = run_json(start + words("--steps 9"));
    CHECK((unbroken.at("skipped") > 2) == (unbroken.at("loss_scale") != 1));
    CHECK(unbroken.at("skipped") < 9);

    const int status = unbroken.at("skipped") > 2 ? 1 : 0;  // Then it only skips steps.
    auto losses =
        run_json(start + words("--steps 2 --tp 3 --sp --dp 2") + save_to(run), status).at("loss");
    const auto second = run_json(resume(run, "--steps 7 --dp 4 --pp 2") + save_to(run));
    const auto third = run_json(resume(run, "--steps 9 --tp 2 --dp 2 --zero 0 --micro-batches 2"));
    for (const auto& leg : {second, third}) {
      losses.insert(losses.end(), leg.at("loss").begin(), leg.at("loss").end());
    }
    CHECK(losses == unbroken.at("loss"));
    CHECK(third.at("digest") == unbroken.at("digest"));
    CHECK(third.at("step_seconds").size() == 2);
    CHECK(second.at("digest") != unbroken.at("digest"));
    CHECK(run_json(resume(run)).at("digest") == second.at("digest"));
  }
}

TEST_CASE("a checkpoint's files depend on no layout, and hold what the digest covers") {
  const ScratchFolder scratch;
  const auto result = run_json(train("--dtype bf16") + save_to(scratch / "dense"));
  run_json(train("--dtype bf16 --tp 3 --dp 2 --pp 2") + save_to(scratch / "split"));
  for (const fs::directory_entry& file : fs::directory_iterator(scratch / "dense")) {
    CHECK((contents_of(file) == contents_of(scratch / "split" / file.path().filename())));
  }
  Digest digest;
  for (const char* file : {"dense/model.safetensors", "dense/optimizer.safetensors"}) {
    for (const auto& [name, value] : read_safetensors(scratch / file)) {
      if (!name.ends_with(".step")) digest.add(name, value);
    }
  }
  CHECK(result.at("digest") == digest.hex());
}

TEST_CASE("training on text lowers the loss") {
  const ScratchFolder scratch;
  const Arguments text{"--text", scratch.write("text", some_text())};
  const std::vector<double> losses = run_json(train("--steps 60 --lr 0.005") + text).at("loss");
  CHECK(std::accumulate(losses.end() - 10, losses.end(), 0.0) / 10 < losses[0] / 2);
}

TEST_CASE("Ctrl-C stops all ranks after one step, and saves it") {
  for (const int number : {SIGINT, SIGTERM}) {
    const ScratchFolder scratch;
    const fs::path run = scratch / "run";
    Program program(train("--tp 2 --dp 2 --steps 1000000 --save-every 2 --json") + save_to(run));
    wait_until([&] { return fs::exists(run); });
    ::kill(program.pid(), number);
    const Outcome outcome = program.wait();
    REQUIRE(outcome.status == 0);
    const auto result = outcome.json();
    CHECK(result.at("interrupted") == true);
    const std::string steps = "--steps " + result.at("step").dump();
    CHECK(run_json(train(steps)).at("digest") == result.at("digest"));
    const auto resumed = run_json(resume(run, steps));
    CHECK(resumed.at("loss").empty());
    CHECK(resumed.at("digest") == result.at("digest"));
  }
}

TEST_CASE("options that contradict a checkpoint are named") {
  const ScratchFolder scratch;
  const fs::path run = scratch / "run";
  const fs::path text = scratch.write("text", some_text());
  const Arguments start = train("--steps 2 --lr 0.002") + Arguments{"--text", text};
  run_json(start + save_to(run));
  check_bad_input(resume(run, "--lr 0.001 --dtype bf16 --seq 9"),
                  {"--lr 0.002", "--dtype f32", "--seq 8"});
  check_bad_input(resume(run, "--model tiny-gpt2"), {"--model tiny-gpt2"});
  check_bad_input(resume(run, "--steps 1"), {"--steps 1", "done 2"});
  check_bad_input(resume(run) + Arguments{"--tokens", scratch.write("ids", "1 2 3")}, {"--tokens"});
  const auto digest =
      run_json(start + words("--model tiny-llama --lr 2e-3 --resume") + Arguments{run})
          .at("digest");

  fs::rename(text, scratch / "moved");
  check_bad_input(resume(run), {"is gone", "--text"});
  CHECK(run_json(resume(run) + Arguments{"--text", scratch / "moved"}).at("digest") == digest);
  scratch.write("text", "1" + some_text().substr(1));
  check_bad_input(resume(run), {"does not hold what it was trained on"});
}

TEST_CASE("a run resumes from a data file whose path is not UTF-8") {
  const ScratchFolder scratch;
  const fs::path run = scratch / "r\xff";
  for (const Arguments& data : {Arguments{"--text", scratch.write("caf\xe9.txt", some_text())},
                                Arguments{"--tokens", scratch.write("\xc3/\xf0\x9f", "1 2 3")}}) {
    run_json(words("train --steps 1 --overwrite") + data + save_to(run));
    run_json(resume(run, "--steps 2") + save_to(run));
    CHECK(run_json(resume(run, "--steps 3")).at("digest") ==
          run_json(words("train --steps 3") + data).at("digest"));
  }
}

TEST_CASE("a checkpoint of format 1 still resumes to the same bits") {
  const auto result = run_json(resume("fixtures/checkpoint-1", "--steps 6 --tp 2"));
  CHECK(result.at("first_step") == 3);
  CHECK(result.at("digest") == "06b3fd55dd7a6c60");
}

TEST_CASE("damage to a checkpoint is named") {
  const ScratchFolder scratch;
  const auto damaged = [&](const std::string& file, const std::function<void(std::string&)>& edit,
                           const std::vector<std::string>& fragments) {
    fs::remove_all(scratch / "run");
    fs::copy("fixtures/checkpoint-1", scratch / "run");
    std::string bytes = contents_of(scratch / "run" / file);
    edit(bytes);
    scratch.write("run/" + file, bytes);
    check_bad_input(resume(scratch / "run", "--dp 3"), fragments + Arguments{file});
  };
  const auto replace = [](const std::string& from, const std::string& to) {
    return [=](std::string& bytes) { bytes.replace(bytes.find(from), from.size(), to); };
  };
  for (const char* file : {"model.safetensors", "optimizer.safetensors"}) {
    damaged(file, [](std::string& bytes) { bytes[bytes.size() - 4] ^= 1; }, {"damaged", "weight"});
    damaged(file, [](std::string& bytes) { bytes.pop_back(); }, {"cut"});
  }
  damaged("config.json", replace("\"llama\"", "\"gpt2\""), {"damaged"});
  damaged("checkpoint.json", replace("\"step\": 3", "\"step\": 2"), {"checksum"});
  damaged("checkpoint.json", replace("\"format\": 1", "\"format\": 99"), {"format 99"});
  damaged("checkpoint.json", replace("\"numerics\": 1", "\"numerics\": 99"), {"numerics version"});
  damaged("checkpoint.json", [](std::string& bytes) { bytes = "[]"; }, {"damaged"});
  damaged("checkpoint.json", [](std::string& bytes) { bytes.resize(100); }, {});
  check_bad_input(resume("fixtures/models/llama"), {"not a checkpoint", "--model"});
  check_bad_input(resume(scratch / "absent"), {"does not exist"});
}

TEST_CASE("a folder that is not a checkpoint is refused before training") {
  const ScratchFolder scratch;
  scratch.write("thesis", "mine");
  check_bad_input(train("--steps 1000000000 --tp 2") + save_to(scratch.path()), {"left alone"});
  CHECK(scratch.names() == Arguments{"thesis"});
  check_bad_input(train("--save-every 2"), {"needs --save"});
}

TEST_CASE("a run replaces only a checkpoint that it wrote or resumed from, unless it is told to") {
  const ScratchFolder scratch;
  const fs::path run = scratch / "run";
  const auto saved_step = [&] {
    return nlohmann::json::parse(contents_of(run / "checkpoint.json")).at("step");
  };
  run_json(train("--layers 1 --steps 3 --save-every 1") + save_to(run));
  fs::copy(run, scratch / "twin");
  for (const Arguments& other : {train("--layers 1 --steps 1000000000 --tp 2"),
                                 train("--steps 1 --save-every 1 --model tiny-gpt2"),
                                 resume(scratch / "twin", "--steps 4")}) {
    check_bad_input(other + save_to(run), {"of step 3", "--resume", "--overwrite"});
    CHECK(saved_step() == 3);
  }
  CHECK(scratch.names() == Arguments{"run", "twin"});

  fs::create_directory_symlink(run, scratch / "link");
  run_json(resume(scratch / "link", "--steps 5 --save-every 1") + save_to(run / ""));
  CHECK(saved_step() == 5);
  scratch.write("run/checkpoint.json", "damaged");
  check_bad_input(train("") + save_to(run), {"--overwrite"});
  run_json(train("--steps 1 --overwrite") + save_to(run));
  CHECK(saved_step() == 1);
  check_bad_input(train("--overwrite"), {"needs --save"});
}

TEST_CASE("a run that diverges or learns nothing says so, and exits 1") {
  for (const char* options : {"--lr 1e30 --steps 4 --tp 2", "--lr 1e30 --dtype f16 --loss-scale 64",
                              "--eps 0 --steps 1"}) {
    CAPTURE(options);
    const Outcome outcome = run_program(train(options) + words("--layers 1"));
    CHECK(outcome.status == 1);
    CHECK(outcome.out.find("has diverged") != std::string::npos);
  }
  const auto skipping = run_json(train("--layers 1 --dtype f16 --loss-scale 1099511627776"), 1);
  CHECK(skipping.at("skipped") == 3);
  CHECK(skipping.at("diverged") == false);
  const std::string underflowing = "--layers 1 --dtype f16 --loss-scale 9.094947017729282e-13";
  const Outcome idle = run_program(train(underflowing));
  CHECK(idle.status == 1);
  CHECK(has(idle.out, "Nothing was trained: every gradient is zero"));

  const ScratchFolder scratch;
  check_failure(
      run_program(words("golden --out") + Arguments{scratch / "run"} + words(underflowing)), 3,
      {"every gradient is zero"});
  run_json(train("--layers 1 --lr 1e30") + save_to(scratch / "run"), 1);
  CHECK(scratch.names() == Arguments{"run.rescued"});
  CHECK(run_json(resume(scratch / "run.rescued"), 1).at("diverged") == true);
}

TEST_CASE("a run that cannot fit is refused with the estimate") {
  const ScratchFolder scratch;
  const Arguments golden = Arguments{"golden", "--out", scratch / "out"};
  for (const Arguments& command : {words("train"), words("check"), words("check --tp 2"), golden}) {
    check_bad_input(command + words("--batch 16000000 --seq 20000"), {"needs about", "PiB"});
    check_bad_input(command + words("--memory-limit 0.01"), {"MiB", "limit is 10.2 MiB"});
  }
  CHECK(scratch.names().empty());
}

TEST_CASE("the estimate splits no row over micro-batches or ranks") {
  const ScratchFolder scratch;
  const Arguments golden = Arguments{"golden", "--out", scratch / "out"};
  for (const Arguments& command : {words("train"), words("check"), golden}) {
    const auto estimate = [&](const std::string& options) {
      const std::string err =
          run_program(command + words("--seq 1600 --memory-limit 0 " + options)).err;
      return err.substr(err.find("needs about"));
    };
    // With one micro-batch, golden makes no split run at all.
    const std::string fewest = command == golden ? "2" : "1";
    CHECK(estimate("--batch 1 --micro-batches 8") ==
          estimate("--batch 1 --micro-batches " + fewest));
    CHECK(estimate("--batch 3 --dp 3 --micro-batches 2") == estimate("--batch 3 --dp 3"));
  }
  check_bad_input(
      words("train --steps 1 --batch 1 --seq 1600 --micro-batches 8 --memory-limit 0.06"),
      {"needs about"});
}

}  // namespace
}  // namespace goldshard::test
