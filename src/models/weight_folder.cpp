#include "models/weight_folder.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "core/text.hpp"
#include "io/json.hpp"
#include "io/text_file.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

// Left in keys, at any depth, by DistributedDataParallel, torch.compile, FSDP and checkpointing.
constexpr std::array wrappers{"module"sv, "_orig_mod"sv, "_fsdp_wrapped_module"sv,
                              "_checkpoint_wrapped_module"sv};
constexpr std::array gpt2_modules{"wte"sv, "wpe"sv, "h"sv, "ln_f"sv};
constexpr std::array llama_modules{"embed_tokens"sv, "layers"sv, "norm"sv};
// Masks and tables that follow from the config. The dots matter: "c_attn.bias" is a parameter.
constexpr std::array buffers{".attn.bias"sv, ".masked_bias"sv, ".causal_mask"sv, ".position_ids"sv,
                             "inv_freq"sv,   "cos_cached"sv,   "sin_cached"sv,   "._extra_state"sv};

bool is_among(std::string_view part, const auto& list) {
  return std::find(list.begin(), list.end(), part) != list.end();
}

// Also true of a broken link, which deserves its own message when it is opened.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// The test is on the name alone, because the Hub cache's links rightly lead out of the folder.
fs::path inside(const fs::path& folder, const std::string& name, const fs::path& named_by) {
  const fs::path relative = fs::path(name).lexically_normal();
  if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
      *relative.begin() == "..") {
    refuse(named_by.string(), ": names ", excerpt(name), ", which is no file inside its folder");
  }
  return folder / relative;
}

std::map<std::string, fs::path> read_index(const fs::path& index) {
  const Json json = read_json(index);
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) {
    refuse(index.string(), ": has no \"weight_map\" from tensors to files");
  }
  std::map<std::string, fs::path> places;
  for (const auto& entry : json["weight_map"].items()) {
    if (!entry.value().is_string()) {
      refuse(index.string(), ": gives no file name for ", excerpt(entry.key()));
    }
    places[entry.key()] = inside(index.parent_path(), entry.value().get<std::string>(), index);
  }
  return places;
}

WeightFolder open_single(const fs::path& path) {
  const SafetensorsReader file(path);
  WeightFolder result{.source = path};
  for (const std::string& key : file.names()) result.listed.push_back({file, key});
  return result;
}

WeightFolder open_indexed(const fs::path& index) {
  const std::map<std::string, fs::path> places = read_index(index);
  std::map<fs::path, SafetensorsReader> files;
  WeightFolder result{.source = index};
  for (const auto& [key, path] : places) {
    if (!files.contains(path) && !is_present(path)) {
      refuse(path.string(), ": is missing, though ", index.filename().string(), " says it holds ",
             excerpt(key));
    }
    result.listed.push_back({files.try_emplace(path, path).first->second, key});
  }
  for (const auto& [path, file] : files) {
    for (const std::string& key : file.names()) {
      if (!places.contains(key)) result.unlisted.push_back({file, key});
    }
  }
  return result;
}

// Saving one file over a sharded checkpoint can remove the shards and leave their index.
bool is_stale(const fs::path& index) {
  const std::map<std::string, fs::path> places = read_index(index);
  return std::none_of(places.begin(), places.end(),
                      [](const auto& place) { return is_present(place.second); });
}

[[noreturn]] void refuse_no_weights(const fs::path& folder) {
  std::set<std::string> found;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    found.insert(entry.path().filename().string());
  }
  const std::string start =
      text(folder.string(), ": has no model.safetensors or model.safetensors.index.json");
  constexpr std::array other_formats{".bin"sv, ".pt"sv, ".pth"sv, ".h5"sv, ".msgpack"sv, ".gguf"sv};
  for (const std::string& name : found) {
    if (name.ends_with(".safetensors") && name.find("model") != std::string::npos) {
      refuse(start, ", but has ", name, "; rename a whole model's file, or restore the index");
    }
  }
  for (const std::string& name : found) {
    if (is_among(fs::path(name).extension().string(), other_formats) &&
        name != "training_args.bin") {
      refuse(start, ", only ", name, ", which is not supported; load the model in transformers",
             " and call save_pretrained to convert it");
    }
  }
  refuse(start, "; for random weights, pass its config.json instead");
}

}  // namespace

WeightFolder open_weight_folder(const fs::path& folder, const ModelConfig& config) {
  if (!config.weights_file.empty()) {
    const fs::path path = inside(folder, config.weights_file, folder / "config.json");
    return path.extension() == ".json" ? open_indexed(path) : open_single(path);
  }
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (is_present(index) && !(is_present(single) && is_stale(index))) return open_indexed(index);
  if (is_present(single)) return open_single(single);
  refuse_no_weights(folder);
}

std::optional<std::string> canonical_name(std::string_view key, Architecture architecture) {
  const bool gpt2 = architecture == Architecture::gpt2;
  std::string name;  // Empty while the prefix lasts.
  while (!key.empty()) {
    const std::string_view part = key.substr(0, key.find('.'));
    key.remove_prefix(std::min(part.size() + 1, key.size()));
    if (!name.empty()) {
      if (!is_among(part, wrappers)) name += text('.', part);
    } else if (part == "lm_head") {
      name = part;
    } else if (gpt2 ? is_among(part, gpt2_modules) : is_among(part, llama_modules)) {
      name = text(gpt2 ? "transformer." : "model.", part);
    }
  }
  const auto ends_name = [&](std::string_view suffix) { return name.ends_with(suffix); };
  if (name.empty() || std::any_of(buffers.begin(), buffers.end(), ends_name)) return std::nullopt;
  return name;
}

}  // namespace goldshard
