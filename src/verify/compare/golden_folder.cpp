#include "verify/compare/golden_folder.hpp"

#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "verify/file_digest.hpp"
#include "verify/replay/step.hpp"
#include "weights/weight_files.hpp"

namespace goldshard {
namespace {

Manifest manifest_in(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!std::filesystem::exists(folder / "manifest.json", ignored)) {
    refuse(folder.string(), ": is not a golden folder, since it has no manifest.json; the first ",
           "argument must be a folder that `goldshard golden` wrote");
  }
  return read_manifest(folder / "manifest.json");
}

}  // namespace

GoldenFolder::GoldenFolder(const std::filesystem::path& path)
    : path_(path),
      manifest_(manifest_in(path)),
      config_(verified_config()),
      dense_(path / "dense.safetensors") {
  if (manifest_.steps > 1) moments_.emplace(path / "optimizer.safetensors");
  for (std::size_t i = 0; i < manifest_.tensors.size(); ++i) index_[manifest_.tensors[i].name] = i;
  check_consistency();
}

void GoldenFolder::verify(const std::string& file) const {
  const auto expected = manifest_.digests.find(file);
  if (expected == manifest_.digests.end() || expected->second == file_digest(path_ / file)) return;
  refuse((path_ / file).string(), ": is damaged or was edited: it does not match its digest in ",
         "manifest.json; write the folder again");
}

ModelConfig GoldenFolder::verified_config() const {
  verify("model/config.json");
  return read_config(path_ / "model");
}

void GoldenFolder::check_consistency() const {
  const auto require = [&](bool fits, const std::string& name) {
    if (fits) return;
    refuse(path_.string(),
           ": its manifest, model/config.json and dense.safetensors disagree about ", name,
           "; write the folder again");
  };
  const std::vector<std::string> names = replay::execution_order(config_, manifest_.recipe);
  for (const std::string& name : names)
    require(find(name) != nullptr && dense_.shape(name) == find(name)->shape, name);
  require(names.size() == manifest_.tensors.size(), "the number of tensors");
  for (const auto& [name, shape] : parameter_shapes(config_))
    require(find(name)->shape == shape, name);
  const Shape& batch = find("input_ids")->shape;
  require(batch.size() == 2 && find("labels")->shape == batch, "the batch");
  require(find("logits")->shape == Shape{batch[0], batch[1], config_.vocab_size}, "logits");
}

const ManifestTensor* GoldenFolder::find(const std::string& name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &manifest_.tensors[found->second];
}

Tensor GoldenFolder::earlier_moment(const std::string& name) const {
  const Shape& shape = dense_.shape(name);
  return moments_ ? moments_->read(name, Slice(shape)) : broadcast_to(zeros({}), shape);
}

}  // namespace goldshard
