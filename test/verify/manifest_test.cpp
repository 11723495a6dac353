#include "verify/manifest.hpp"

#include <nlohmann/json.hpp>

#include "support/checks.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a mutated manifest is refused by name, or its slices fit its tensors and ranks") {
  auto shortened = nlohmann::json::parse(contents_of("fixtures/golden-format-1/manifest.json"));
  auto& tensors = shortened.at("tensors");
  tensors.erase(tensors.begin() + 3, tensors.end());
  const std::string sound = shortened.dump();

  const ScratchFolder folder;
  std::mt19937 random(1);
  int accepted = 0;
  for (int i = 0; i < 2000; ++i) {
    try {
      const Manifest manifest =
          read_manifest(folder.write("manifest.json", mutated(sound, random)));
      for (const ManifestTensor& tensor : manifest.tensors) {
        CHECK(std::ssize(tensor.slices) == manifest.layout.ranks());
        for (const auto& slice : tensor.slices)
          CHECK((!slice || slice->global_shape() == tensor.shape));
      }
      ++accepted;
    } catch (const InputError& error) {
      CHECK_MESSAGE(std::string(error.what()).find("manifest.json") != std::string::npos,
                    std::string(error.what()));
    }
  }
  CHECK(accepted > 10);
}

}  // namespace
}  // namespace goldshard::test
