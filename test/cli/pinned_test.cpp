// What the program gives today, so that a change to the models or the replay cannot move it unseen.

#include <doctest/doctest.h>

#include <algorithm>

#include "cli/golden_run.hpp"
#include "core/text.hpp"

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
      {"gemma2", {"241c7574776da398", "8f5ba4d677983de4", "96a7500fdc026ae1"}},
      {"gemma3_text", {"e162ff5e1c55f586", "831974b3da5a0b52", "6ae475642bda0749"}},
      {"gpt_neox", {"ed8d58f03007fa6d", "6b3edab184602893", "49b20ce23149173f"}},
      {"gpt_neox-serial", {"1c19bcfa9522a0ae", "0b4aef7f7a0b08ae", "d589865e7b1dd33a"}},
      {"llama-yarn", {"8d9ddc34a5b268ef", "60c3d4c9c7dd87aa", "0c36fcf376bcb89f"}},
      {"mistral", {"e98e02950dab03b9", "84e338ce19272bce", "599885ed84710e3c"}},
      {"olmo2", {"a5ec02b9b3483ddb", "8187f288f803c626", "a8c7e1aedfdee3ee"}},
      {"phi3", {"89e38e184fb26577", "50a5bd5d31aa709e", "6e1a92334e52b3a5"}},
      {"phi3-longrope", {"d658f4d0057df4c1", "91790f2b565a413d", "49990aad76a60b9f"}},
      {"qwen2", {"45025cdac22b61e3", "21f04247e1c28133", "895e184735df2349"}},
      {"qwen3", {"f75a96f1f72d5c02", "1292cebec12d58c4", "abe23718541323bf"}},
      {"granite", {"3b23fd8c52626eaf", "e97d33af4ef87371", "f5249e9eccd306a6"}},
      {"smollm3", {"6ffe251ba55fac7e", "6f75ef0b3d9377fa", "aff25168fef58a97"}},
      {"tiny-moe", {"5251936e5a8302f5", "e3b85faa4d927210", "6b614d9268c09a19"}},
      {"mixtral", {"db14aa898538bf90", "dfc365c43207cf3e", "92c2ab3aa936c449"}},
      {"qwen3_moe", {"c3939eb5913ab138", "5630dc99d32b240b", "ff90128b7933f4aa"}},
      {"gpt_oss", {"caef4254bc3e214d", "5e75c465ff39d89d", "525d07bab9089127"}},
      {"deepseek_v3", {"330ae56c5c68ed20", "bec1b1e5af93757c", "b72ae98d9b005ae3"}},
      {"deepseek_v3-variant", {"e84d30101e4003b7", "acdcba6afc6bdef8", "4c30aa280ef34242"}},
  };
  for (const auto& [model, digests] : pins) {
    const std::string folder = "fixtures/models/" + model;
    const std::string job = fs::exists(folder)
                                ? text(folder, " --tokens ", folder, "/tokens.safetensors")
                                : model + " --batch 2 --seq 8";
    for (std::size_t i = 0; const std::string dtype : {"f32", "bf16", "f16"}) {
      const std::string command = text("check --steps 2 --tp 2 --dtype ", dtype, " --model ", job);
      CHECK_MESSAGE(run_json(words(command)).at("digest").at("dense") == digests.at(i++), command);
    }
  }
}

// test/python/evidence/make_test_dumps.py writes the dumps and their pins.
TEST_CASE("compare gives its pinned verdicts and causes on PyTorch's dumps") {
  const auto pins = nlohmann::json::parse(contents_of("fixtures/dumps/pins.json"));
  for (const auto& entry : pins.items()) {
    CAPTURE(entry.key());
    const auto& pin = entry.value();
    const GoldenRun golden(pin.at("golden").get<std::string>());
    const auto result =
        run_json({"compare", golden.folder(), "fixtures/dumps/" + entry.key(), "--partial"},
                 pin.contains("first") ? 1 : 0);
    if (pin.contains("first")) {
      CHECK(result.at("first").at("tensor") == pin.at("first"));
      CHECK(result.at("first").at("cause") == pin.at("cause"));
      continue;
    }
    // A pass must show something: half of the tensors to within four roundings of bf16.
    std::vector<double> resolutions;
    for (const auto& tensor : result.at("tensors")) resolutions.push_back(tensor.at("resolution"));
    REQUIRE(resolutions.size() == pin.at("tensors"));
    std::sort(resolutions.begin(), resolutions.end());
    const bool is_f32 = !has(pin.at("golden").get<std::string>(), "f16");
    CHECK(resolutions[resolutions.size() / 2] < (is_f32 ? 1e-5 : 0x1p-6));
  }
}

}  // namespace
}  // namespace goldshard::test
