#include "golden/manifest.hpp"

#include <nlohmann/json.hpp>

#include "support/checks.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a manifest's shapes and seed are held to their limits") {
  using nlohmann::json;
  const json sound = json::parse(contents_of("fixtures/golden-format-1/manifest.json"));
  const ScratchFolder folder;
  const auto refused = [&](const char* pointer, const json& value, const std::string& cause) {
    json manifest = sound;
    manifest["tensors"][0]["slices"] = json(4, nullptr);
    manifest[json::json_pointer(pointer)] = value;
    check_refused([&] { (void)read_manifest(folder.write("manifest.json", manifest.dump())); },
                  {"manifest.json: ", cause});
  };
  refused("/tensors/0/shape", Shape(65, 1), "the limit is 64");
  refused("/tensors/0/shape", Shape(2, std::int64_t{1} << 30), "too many elements");
  for (const json& bad : {json(-1), json(1.5), json(1e30)}) {
    refused("/tensors/0/shape/0", bad, "not a count");
    refused("/options/seed", bad, "seed needs a whole number");
  }
}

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
