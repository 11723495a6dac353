#include "weights/weight_files.hpp"

#include <algorithm>
#include <cstring>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "io/text_file.hpp"
#include "weights/weight_folder.hpp"
#include "weights/weight_keys.hpp"

namespace goldshard {
namespace {

using Weights = std::map<std::string, StoredWeight>;

std::string place_of(const StoredWeight& weight) {
  return text(weight.file.path().string(), ": ", excerpt(weight.key));
}

Tensor read_f32(const StoredWeight& weight, const Slice& part) {
  return cast(weight.file.read(weight.key, part), DType::f32);
}

Weights by_canonical_name(const std::vector<StoredWeight>& stored, const WeightKeys& keys) {
  Weights weights;
  for (const StoredWeight& weight : stored) {
    const std::string name = keys.meaning_of(weight.key).name;
    if (name.empty()) continue;
    const auto [first, is_new] = weights.emplace(name, weight);
    if (!is_new) {
      refuse(place_of(weight), " and ", excerpt(first->second.key), " in ",
             first->second.file.path().filename().string(), " both mean ", excerpt(name),
             "; remove one of them");
    }
  }
  return weights;
}

// If the language model is at the top, a module beside it ("value_head.norm.weight", or a copy
// under "ema.") is none of its own, whatever the names inside.
std::vector<StoredWeight> without_neighbours(std::vector<StoredWeight> stored,
                                             const WeightKeys& keys, const std::string& block) {
  const auto is_first_block_at_top = [&](const StoredWeight& weight) {
    const auto [name, is_nested] = keys.meaning_of(weight.key);
    return !is_nested && name.starts_with(block);
  };
  if (std::any_of(stored.begin(), stored.end(), is_first_block_at_top)) {
    std::erase_if(
        stored, [&](const StoredWeight& weight) { return keys.meaning_of(weight.key).is_nested; });
  }
  return stored;
}

// What an index forgot to list is still of use, if the model needs it.
Weights gather(const WeightFolder& folder, const std::map<std::string, Shape>& needed,
               const ModelConfig& config) {
  const WeightKeys keys(config);
  const std::string first_block = config.graph->block_prefix + "0.";
  Weights weights = by_canonical_name(without_neighbours(folder.listed, keys, first_block), keys);
  std::vector<StoredWeight> forgotten = folder.unlisted;
  std::erase_if(forgotten, [&](const StoredWeight& weight) {
    const std::string name = keys.meaning_of(weight.key).name;
    return !needed.contains(name) || weights.contains(name);
  });
  weights.merge(by_canonical_name(forgotten, keys));
  return weights;
}

void check_weight(const StoredWeight& weight, const Shape& shape) {
  if (!weight.file.contains(weight.key)) {
    refuse(place_of(weight), " is missing, though the index says that this file holds it");
  }
  const Shape& stored = weight.file.shape(weight.key);
  // Weights in 8 bits mean nothing without their scales.
  if (const DType dtype = weight.file.dtype(weight.key); !is_float(dtype) || is_fp8(dtype)) {
    refuse(
        place_of(weight), " is ", dtype,
        "; weights must be floats of 16 bits or more, and quantized checkpoints are not supported");
  }
  if (stored != shape) {
    const bool transposed = stored == Shape(shape.rbegin(), shape.rend());
    refuse(place_of(weight), " has shape ", stored, ", but the config asks for ", shape,
           transposed ? "; it seems to be transposed" : "");
  }
}

// A few rows at a time, since these may be the largest weights of a model.
bool same_values(const StoredWeight& a, const StoredWeight& b, const Shape& shape) {
  const std::int64_t rows = 1 + (1 << 20) / (numel(shape) / shape[0]);
  for (std::int64_t row = 0; row < shape[0]; row += rows) {
    const Slice part = Slice(shape).with(0, Range{row, std::min(row + rows, shape[0])});
    const Buffer from_a = read_f32(a, part).buffer();
    const Buffer from_b = read_f32(b, part).buffer();
    if (std::memcmp(from_a.data.get(), from_b.data.get(), from_a.size) != 0) return false;
  }
  return true;
}

// A tied weight may be stored under either name, or both. This leaves it under the embedding's.
void untangle_tie(Weights& weights, const std::string& embedding_name, const Shape& shape) {
  const auto node = weights.extract(graph::head_weight);
  if (node.empty() || !node.mapped().file.contains(node.mapped().key)) return;
  const StoredWeight& head = node.mapped();
  const auto embedding = weights.find(embedding_name);
  if (embedding == weights.end() || !embedding->second.file.contains(embedding->second.key)) {
    weights.insert_or_assign(embedding_name, head);
    return;
  }
  check_weight(embedding->second, shape);
  check_weight(head, shape);
  if (!same_values(embedding->second, head, shape)) {
    refuse(place_of(head), " differs from ", excerpt(embedding->second.key),
           ", but the config ties them; set tie_word_embeddings to false, or remove one");
  }
}

// transformers reads an index's files in order and keeps the last copy, whatever the index says.
void check_later_copies(const WeightFolder& folder, const StoredWeight& weight) {
  for (const StoredWeight& copy : folder.unlisted) {
    if (copy.key != weight.key || copy.file.path() == weight.file.path()) continue;
    const Shape& shape = weight.file.shape(weight.key);
    if (copy.file.shape(copy.key) == shape && same_values(weight, copy, shape)) continue;
    refuse(place_of(copy), ", which transformers would take, differs from the copy in ",
           weight.file.path().filename().string(), " that the index names; remove one of them");
  }
}

[[noreturn]] void refuse_missing(const WeightFolder& folder, const std::string& name,
                                 const Weights& weights) {
  std::string hint;
  if (name == graph::head_weight) {
    hint = "; if it is the embedding, set tie_word_embeddings to true in the config";
  } else if (weights.size() <= 1 && !folder.listed.empty()) {
    hint = text("; its keys, such as ", excerpt(folder.listed.back().key), ", fit another model");
  }
  refuse(folder.source.string(), ": has no \"", name, "\", which the config asks for", hint);
}

}  // namespace

WeightFiles::WeightFiles(const std::filesystem::path& folder, const ModelConfig& config) {
  const graph::Graph& model = *config.graph;
  std::map<std::string, Shape> needed;
  for (const graph::Weight& weight : model.weights) needed[weight.name] = weight.shape;
  const WeightFolder stored = open_weight_folder(folder, config);
  weights_ = gather(stored, needed, config);
  if (model.is_tied) untangle_tie(weights_, model.token_table().name, model.token_table().shape);

  for (const graph::Weight& weight : model.weights) {
    if (!weights_.contains(weight.name)) refuse_missing(stored, weight.name, weights_);
    check_weight(weights_.at(weight.name), weight.shape);
    check_later_copies(stored, weights_.at(weight.name));
  }
  for (const auto& [name, weight] : weights_) {
    if (needed.contains(name)) continue;
    refuse(place_of(weight), " has no place in the model that the config describes, which would",
           " run without it; correct the config, or remove the tensor");
  }
}

Tensor WeightFiles::read(const std::string& name, const Slice& part) const {
  const auto weight = weights_.find(name);
  if (weight == weights_.end()) refuse("WeightFiles: the model has no parameter \"", name, "\"");
  return read_f32(weight->second, part);
}

}  // namespace goldshard
