#include "model/weights/weight_folder.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "core/text.hpp"
#include "io/json.hpp"
#include "io/text_file.hpp"
#include "model/weights/weight_keys.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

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

WeightFolder open_indexed(const fs::path& index, const WeightKeys& keys) {
  std::map<std::string, fs::path> places = read_index(index);
  std::erase_if(places, [&](const auto& place) { return keys.is_cut_off(place.first); });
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
      if (!places.contains(key) || places.at(key) < path) result.unlisted.push_back({file, key});
    }
  }
  return result;
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.')) names.insert(name);
  }
  return names;
}

bool has_other_format(const std::string& name) {
  constexpr std::array extensions{".bin"sv, ".pt"sv, ".pth"sv, ".h5"sv, ".msgpack"sv, ".gguf"sv};
  const std::string extension = fs::path(name).extension().string();
  return std::count(extensions.begin(), extensions.end(), extension) > 0 &&
         name != "training_args.bin";
}

// What save_pretrained(variant="fp16") writes, apart from shards.
bool is_variant(const std::string& name) {
  if (name.starts_with("model.safetensors.index.")) return name.ends_with(".json");
  return name.starts_with("model.") && name.ends_with(".safetensors") &&
         name.find("-of-") == std::string::npos;
}

// For a folder without the usual names. A variant will do if there are no other weights.
fs::path only_variant(const fs::path& folder) {
  const std::set<std::string> found = names_in(folder);
  const std::string start =
      text(folder.string(), ": has no model.safetensors or model.safetensors.index.json");
  if (const auto variant = std::find_if(found.begin(), found.end(), is_variant);
      variant != found.end()) {
    for (const std::string& name : found) {
      if (name == *variant || !(is_variant(name) || name.starts_with("pytorch_model"))) continue;
      refuse(start, ", but has both ", *variant, " and ", name,
             "; name the safetensors file or index in the config, as \"transformers_weights\"");
    }
    return folder / *variant;
  }
  for (const std::string& name : found) {
    if (name.ends_with(".safetensors") && name.find("model") != std::string::npos) {
      refuse(start, ", but has ", name, "; rename a whole model's file, or restore the index");
    }
  }
  if (const auto other = std::find_if(found.begin(), found.end(), has_other_format);
      other != found.end()) {
    refuse(start, ", only ", *other, ", which is not supported; load the model in transformers",
           " and call save_pretrained to convert it");
  }
  refuse(start, "; for random weights, pass its config.json instead");
}

fs::path weights_or_index(const fs::path& folder, const ModelConfig& config) {
  if (!config.weights_file.empty()) {
    return inside(folder, config.weights_file, folder / "config.json");
  }
  const fs::path single = folder / "model.safetensors";
  fs::path index = folder / "model.safetensors.index.json";
  std::error_code ignored;  // As in transformers, a single file wins.
  if (is_present(index) && !fs::is_regular_file(single, ignored)) return index;
  return is_present(single) ? single : only_variant(folder);
}

}  // namespace

fs::path snapshot_of(const fs::path& folder) {
  const fs::path snapshots = folder / "snapshots";
  if (is_present(folder / "config.json") || !is_present(snapshots)) return folder;
  const std::set<std::string> found = names_in(snapshots);
  if (is_present(folder / "refs/main")) {
    const std::string line = read_text(InputFile(folder / "refs/main"));
    const std::string commit = line.substr(0, line.find_first_of(" \r\n"));
    if (found.contains(commit)) return snapshots / commit;
  }
  if (found.size() != 1) {
    refuse(folder.string(), ": is a repository in the Hub's cache, with ", found.size(),
           " snapshots and none of its main branch; pass one of the folders in ",
           snapshots.string());
  }
  return snapshots / *found.begin();
}

WeightFolder open_weight_folder(const fs::path& folder, const ModelConfig& config) {
  const fs::path path = weights_or_index(folder, config);
  return path.extension() == ".json" ? open_indexed(path, WeightKeys(config)) : open_single(path);
}

}  // namespace goldshard
