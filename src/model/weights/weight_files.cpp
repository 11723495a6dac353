#include "model/weights/weight_files.hpp"

#include <algorithm>
#include <cstring>

#include <goldshard/tensor/views.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "model/weights/weight_folder.hpp"
#include "model/weights/weight_keys.hpp"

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
Weights gather(const WeightFolder& folder, const ModelConfig& config) {
  const WeightKeys keys(config);
  const std::string first_block = config.graph->block_prefix + "0.";
  Weights weights = by_canonical_name(without_neighbours(folder.listed, keys, first_block), keys);
  std::vector<StoredWeight> forgotten = folder.unlisted;
  std::erase_if(forgotten, [&](const StoredWeight& weight) {
    const std::string name = keys.meaning_of(weight.key).name;
    return !config.graph->weight_index.contains(name) || weights.contains(name);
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

// transformers saves each expert's matrices on their own, unless they are [in, out].
std::vector<const char*> matrices_of(const graph::Weight& weight) {
  if (weight.name.ends_with(".experts.gate_up_proj") && weight.axis == 1) return {"gate", "up"};
  if (weight.name.ends_with(".experts.down_proj") && weight.axis == 2) return {"down"};
  return {};
}

// After its last block, DeepSeek-V3 has one that predicts a further token. It is no part of the
// logits or the loss, and only it has an eh_proj.
void drop_further_predictions(Weights& left) {
  constexpr std::string_view mark = "eh_proj.weight";
  std::vector<std::string> blocks;
  for (const auto& [name, weight] : left) {
    if (name.ends_with(mark)) blocks.push_back(name.substr(0, name.size() - mark.size()));
  }
  for (const std::string& block : blocks)
    std::erase_if(left, [&](const auto& entry) { return entry.first.starts_with(block); });
}

[[noreturn]] void refuse_missing(const WeightFolder& folder, const std::string& name,
                                 bool fits_nothing) {
  std::string hint;
  if (name == graph::head_weight) {
    hint = "; if it is the embedding, set tie_word_embeddings to true in the config";
  } else if (name.find(".experts.") != std::string::npos && name.ends_with(".weight")) {
    hint = "; Mixtral's files call gate_proj, up_proj and down_proj w1, w3 and w2";
  } else if (fits_nothing && !folder.listed.empty()) {
    hint = text("; its keys, such as ", excerpt(folder.listed.back().key), ", fit another model");
  }
  refuse(folder.source.string(), ": has no \"", name, "\", which the config asks for", hint);
}

}  // namespace

WeightFiles::WeightFiles(const std::filesystem::path& folder, const ModelConfig& config) {
  const graph::Graph& model = *config.graph;
  const WeightFolder stored = open_weight_folder(folder, config);
  Weights left = gather(stored, config);
  if (model.is_tied) untangle_tie(left, model.token_table().name, model.token_table().shape);
  const bool fits_nothing = left.size() <= 1;

  for (const graph::Weight& weight : model.weights) {
    const auto take = [&](const std::string& name, const Shape& shape) {
      const auto node = left.extract(name);
      if (node.empty()) refuse_missing(stored, name, fits_nothing);
      check_weight(node.mapped(), shape);
      check_later_copies(stored, node.mapped());
      weights_[weight.name].push_back(node.mapped());
    };
    const Shape& shape = weight.shape;
    if (const auto packed = left.find(weight.name + "_blocks"); packed != left.end())
      refuse(place_of(packed->second), " holds MXFP4 codes, and quantized checkpoints are not ",
             "supported; dequantize the model in transformers, and save it");
    const std::vector<const char*> parts = matrices_of(weight);
    if (parts.empty() || left.contains(weight.name)) {
      take(weight.name, shape);
      continue;
    }
    const std::string module = weight.name.substr(0, weight.name.rfind('.') + 1);
    for (std::int64_t expert = 0; expert < shape[0]; ++expert) {
      for (const char* part : parts)
        take(text(module, expert, ".", part, "_proj.weight"),
             {shape[1] / std::ssize(parts), shape[2]});
    }
  }
  drop_further_predictions(left);
  if (left.empty()) return;
  refuse(place_of(left.begin()->second),
         " has no place in the model that the config describes, which would",
         " run without it; correct the config, or remove the tensor");
}

Tensor WeightFiles::read(const std::string& name, const Slice& part) const {
  const auto found = weights_.find(name);
  if (found == weights_.end()) refuse("WeightFiles: the model has no parameter \"", name, "\"");
  const std::vector<StoredWeight>& pieces = found->second;
  const Shape& shape = pieces[0].file.shape(pieces[0].key);
  if (shape.size() == part.global_shape().size()) return read_f32(pieces[0], part);

  const std::int64_t per_expert = part.global_shape()[1] / shape[0];
  std::vector<Tensor> rows{zeros({0, part.local_shape()[2]})};
  for (const Range experts : part.ranges(0)) {
    for (std::int64_t expert = experts.begin; expert < experts.end; ++expert) {
      for (const Range wanted : part.ranges(1)) {
        for (std::int64_t i = 0; i < per_expert; ++i) {
          const auto within = [&](std::int64_t row) {
            return std::clamp<std::int64_t>(row - i * shape[0], 0, shape[0]);
          };
          const Range own{within(wanted.begin), within(wanted.end)};
          rows.push_back(read_f32(pieces[expert * per_expert + i],
                                  Slice(shape).with(0, own).with(1, part.ranges(2))));
        }
      }
    }
  }
  return reshape(concatenate(rows, 0), part.local_shape());
}

}  // namespace goldshard
