#include "compare/golden_folder.hpp"

#include <goldshard/tensor/views.hpp>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "compare/selection.hpp"
#include "core/text.hpp"
#include "golden/file_digest.hpp"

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
  for (const ManifestTensor& tensor : manifest_.tensors)
    held_[tensor.name] = made_[tensor.name] = &tensor;
  for (const ManifestTensor& tensor : manifest_.omitted) made_[tensor.name] = &tensor;
  check_consistency();
  if (!manifest_.omitted.empty()) weights_.emplace(path / "model", config_);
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
  const std::vector<std::string> names =
      names_made(manifest_.selection.until, config_, manifest_.recipe);
  for (const std::string& name : names) require(made_.contains(name), name);
  require(names.size() == manifest_.tensors.size() + manifest_.omitted.size(),
          "the number of tensors");
  for (const std::string& name : names) {
    const bool is_given =
        name == "input_ids" || name == "labels" || name.ends_with(".dropout_mask");
    require(find(name) != nullptr || !is_given, name);
  }
  for (const ManifestTensor& tensor : manifest_.tensors)
    require(dense_.shape(tensor.name) == tensor.shape, tensor.name);
  for (const graph::Weight& weight : model().weights)
    require(placement(weight.name).shape == weight.shape, weight.name);
  const Shape& batch = find("input_ids")->shape;
  require(batch.size() == 2 && find("labels")->shape == batch, "the batch");
  for (const char* name : {"attention_mask", "position_ids"})
    require(!dense_.contains(name) || dense_.shape(name) == batch, name);
  for (const auto& [name, value] : model().traced)
    require(!made_.contains(name) ||
                placement(name).shape == model().calls[value].features.shape(batch[0], batch[1]),
            name);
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
  const auto found = held_.find(name);
  return found == held_.end() ? nullptr : found->second;
}

const ManifestTensor& GoldenFolder::placement(const std::string& name) const {
  return *made_.at(name);
}

Tensor GoldenFolder::read(const std::string& name) const {
  const bool is_elsewhere = weights_ && !dense_.contains(name);
  return is_elsewhere ? weights_->read(name, Slice(placement(name).shape)) : dense_.read(name);
}

Tensor GoldenFolder::earlier_moment(const std::string& name) const {
  const Shape& shape = placement(name).shape;
  return moments_ ? moments_->read(name, Slice(shape)) : broadcast_to(zeros({}), shape);
}

}  // namespace goldshard
