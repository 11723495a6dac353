#include "verify/compare/golden_folder.hpp"

#include <goldshard/tensor/views.hpp>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "verify/file_digest.hpp"
#include "verify/replay/step.hpp"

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
  const auto extra = [&](const char* name) {
    return dense_.contains(name) ? std::optional(read(name)) : std::nullopt;
  };
  batch_ = {read("input_ids"), read("labels"), extra("attention_mask"), extra("position_ids")};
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
  for (const graph::Weight& weight : model().weights)
    require(find(weight.name)->shape == weight.shape, weight.name);
  const Shape& batch = find("input_ids")->shape;
  require(batch.size() == 2 && find("labels")->shape == batch, "the batch");
  for (const char* name : {"attention_mask", "position_ids"})
    require(!dense_.contains(name) || dense_.shape(name) == batch, name);
  for (const auto& [name, value] : model().traced)
    require(find(name)->shape == model().calls[value].features.shape(batch[0], batch[1]), name);
}

std::optional<Tensor> GoldenFolder::padding(const std::string& name, const Slice& part) const {
  const graph::Call* call = model().find(name);
  if (call == nullptr || !batch_.attention_mask) return std::nullopt;
  Shape shape(part.global_shape().size(), 1);
  shape[0] = batch_.input_ids.size(0);
  shape[call->features.position_axis()] = batch_.input_ids.size(1);
  const Tensor is_masked = reshape(equal(*batch_.attention_mask, 0), shape);
  return slice(broadcast_to(is_masked, part.global_shape()), part);
}

bool GoldenFolder::predicts_from_padding() const {
  return batch_.attention_mask &&
         any(logical_and(equal(*batch_.attention_mask, 0),
                         not_equal(shifted_labels(batch_), ignored_label)));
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
