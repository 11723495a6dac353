// What the program gives today, so that a change to the models or the replay cannot move it unseen.

#include <doctest/doctest.h>

#include <cmath>

#include "cli/golden_run.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

// These cover activations and their names. If one moves, so must `numerics_version`.
TEST_CASE("check gives its pinned digests") {
  const std::map<std::string, std::vector<std::string>> pins{
      {"tiny-llama", {"d083df5e01718191", "c50cb4f66ce35747", "d59fb0e5555f5d5b"}},
      {"tiny-gpt2", {"8eabbe63a86a2d78", "6151e0269cb524b9", "824d7693819e50fe"}},
      {"gpt2", {"2ad708bc5e0be8aa", "b999b049296dabd5", "6a23b28eae711e55"}},
      {"gpt2-variant", {"8daf0dc102a2949b", "f0d912ec37d0b1e8", "fe618010c0b2ceaa"}},
      {"llama", {"da9ce80485e103b7", "d303c4c69777a043", "420171c7a7404ce0"}},
      {"llama-biased", {"123ce1e5eaf73027", "18505db717eb5d13", "da16ec4b5c22d3a9"}},
      {"llama-padded", {"08fd3c88f7c32033", "6f0cb9d17256a0db", "163e19af9803679c"}},
      {"llama3", {"2a63564aad74d201", "b8d5d36289245dfc", "bacb4c3656fe2e22"}},
  };
  for (const auto& [model, digests] : pins) {
    const std::string folder = "fixtures/models/" + model;
    const std::string job = fs::exists(folder)
                                ? folder + " --tokens " + folder + "/tokens.safetensors"
                                : model + " --batch 2 --seq 8";
    for (std::size_t i = 0; const std::string dtype : {"f32", "bf16", "f16"}) {
      const std::string command = "check --steps 2 --tp 2 --dtype " + dtype + " --model " + job;
      CHECK_MESSAGE(run_json(words(command)).at("digest").at("dense") == digests.at(i++), command);
    }
  }
}

// examples/pytorch/make_test_dumps.py writes the dumps and their pins.
TEST_CASE("compare gives its pinned verdicts, causes and ratios on PyTorch's dumps") {
  const auto pins = nlohmann::json::parse(contents_of("fixtures/dumps/pins.json"));
  for (const auto& entry : pins.items()) {
    CAPTURE(entry.key());
    const auto& pin = entry.value();
    const GoldenRun golden(pin.at("golden"));
    const auto result = run_json({"compare", golden.folder(), "fixtures/dumps/" + entry.key()},
                                 pin.contains("first") ? 1 : 0);
    if (pin.contains("first")) {
      CHECK(result.at("first").at("tensor") == pin.at("first"));
      CHECK(result.at("first").at("cause") == pin.at("cause"));
    }
    CHECK(result.at("tensors").size() == pin.at("ratios").size());
    for (const auto& tensor : result.at("tensors")) {
      const std::string name = tensor.at("tensor");
      const double ratio = tensor.at("ratio");
      const double pinned = pin.at("ratios").at(name);
      CHECK_MESSAGE(std::abs(ratio - pinned) <= 0.02 * pinned, name, ": ", ratio);
    }
  }
}

}  // namespace
}  // namespace goldshard::test
