// libFuzzer targets for the file readers; scripts/fuzz builds and runs them. A reader may refuse
// its input with an InputError. Any other exception, a crash, a hang or a huge allocation is a bug.
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>

#include <goldshard/core/error.hpp>

#include "golden/manifest.hpp"
#include "io/safetensors.hpp"
#include "io/tokens.hpp"
#include "model/weights/weight_files.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

const ScratchFolder folder;

void require(bool holds) {
  if (!holds) std::abort();
}

void fuzz_safetensors(std::string_view input) {
  const SafetensorsReader file(folder.write("input", input));
  for (const std::string& name : file.names()) {
    const Tensor tensor = file.read(name);
    require(tensor.byte_count() < std::ssize(input));
    if (tensor.ndim() == 0) continue;
    const Slice half = Slice(tensor.shape()).with(-1, Range{0, tensor.size(-1) / 2});
    require(file.read(name, half).shape() == half.local_shape());
  }
}

void fuzz_tokens(std::string_view input) {
  const TokenBatch batch = read_tokens(folder.write("input", input));
  require(batch.input_ids.ndim() == 2 && batch.input_ids.numel() > 0);
  require(batch.labels.shape() == batch.input_ids.shape());
}

void fuzz_config(std::string_view input) {
  const ModelConfig config = read_config(folder.write("input", input));
  try {
    for (const graph::Weight& weight : config.graph->weights) require(numel(weight.shape) > 0);
    require(parse_config(config.json, "saved").json == config.json);
  } catch (const InputError&) {
    std::abort();  // What was accepted must be usable.
  }
}

void fuzz_manifest(std::string_view input) {
  const Manifest manifest = read_manifest(folder.write("input", input));
  for (const ManifestTensor& tensor : manifest.tensors) {
    require(std::ssize(tensor.slices) == manifest.layout.ranks());
  }
}

// The input is the index of a folder whose shards are sound.
void fuzz_index(std::string_view input) {
  static const ModelConfig config = [] {
    std::filesystem::copy("fixtures/models/llama3", folder.path());
    return read_config(folder.path());
  }();
  folder.write("model.safetensors.index.json", input);
  const WeightFiles files(folder.path(), config);
}

}  // namespace
}  // namespace goldshard::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace goldshard::test;
  static const std::map<std::string, void (*)(std::string_view)> targets{
      {"safetensors", fuzz_safetensors},
      {"tokens", fuzz_tokens},
      {"config", fuzz_config},
      {"manifest", fuzz_manifest},
      {"index", fuzz_index}};
  static const char* const name = std::getenv("GOLDSHARD_FUZZ_TARGET");
  try {
    targets.at(name == nullptr ? "safetensors" : name)({reinterpret_cast<const char*>(data), size});
  } catch (const goldshard::InputError& refusal) {
    require(std::string_view(refusal.what()).size() < 2000);
  }
  return 0;
}
