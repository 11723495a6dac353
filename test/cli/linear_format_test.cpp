#include <map>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "cli/golden_run.hpp"
#include "core/text.hpp"

namespace goldshard::test {
namespace {

// If one moves, so must `numerics_version`.
TEST_CASE("check gives its pinned digests in each linear format") {
  const std::map<std::string, std::vector<std::string>> pins{
      {"fp8", {"9e399796b2d99333", "9081f5b36ed6b8b8"}},
      {"mxfp8", {"812bd23b6f963b41", "c3c18d0f0b469459"}},
      {"mxfp4", {"a99302eb281b1516", "4f8d0a2e255b5b5b"}},
      {"nvfp4", {"87a96e6eb8b89c35", "f8b9000cb562c57e"}},
      {"mxfp8 --scale-rule nvidia", {"31c982b74c9724c9", "5a822aa78261c613"}},
      {"nvfp4 --scale-rule nvidia", {"d2059642b8a5690b", "b28cf4a36877ad78"}},
  };
  for (const auto& [format, digests] : pins) {
    for (std::size_t i = 0; const char* job : {"tiny-llama", "tiny-gpt2 --dtype bf16"}) {
      const std::string command = text("check --steps 2 --tp 3 --batch 2 --seq 40 --model ", job,
                                       " --linear-format ", format);
      CHECK_MESSAGE(run_json(words(command)).at("digest").at("dense") == digests.at(i++), command);
    }
  }
}

TEST_CASE("a checkpoint remembers its linear format") {
  const ScratchFolder scratch;
  const std::string saved = scratch / "saved";
  const Arguments job = words("train --batch 2 --seq 8 --linear-format mxfp4 --scale-rule nvidia");
  const auto whole = run_json(job + words("--steps 2"));
  run_json(job + Arguments{"--steps", "1", "--save", saved});
  const Arguments resume{"train", "--steps", "2", "--tp", "3", "--resume", saved};
  CHECK(run_json(resume).at("digest") == whole.at("digest"));
  check_bad_input(resume + words("--linear-format mxfp8"), {"it has --linear-format mxfp4"});
  check_bad_input(resume + words("--scale-rule ocp"), {"it has --scale-rule nvidia"});
}

TEST_CASE("a golden folder records its linear format") {
  const GoldenRun golden("--layers 1 --batch 1 --seq 8 --linear-format mxfp8 --scale-rule nvidia");
  const auto manifest = nlohmann::json::parse(contents_of(golden.folder() / "manifest.json"));
  CHECK(manifest.at("format") == 4);
  CHECK(manifest.at("options").at("linear_format") == "mxfp8");
  CHECK(manifest.at("options").at("scale_rule") == "nvidia");
  CHECK(run_json(golden.compare(golden.read())).at("verdict") == "pass");
}

TEST_CASE("an unknown format, and a rule without blocks, are refused") {
  check_bad_input(words("check --linear-format int8"), {"--linear-format", "nvfp4"});
  check_bad_input(words("check --scale-rule nvidia"), {"--scale-rule is for"});
  check_bad_input(words("check --linear-format fp8 --scale-rule nvidia"), {"--scale-rule is for"});
}

}  // namespace
}  // namespace goldshard::test
