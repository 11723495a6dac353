#include "cli/resume.hpp"

#include <algorithm>
#include <set>

#include "core/text.hpp"
#include "io/json.hpp"
#include "train/digest.hpp"
#include "train/option_table.hpp"

namespace goldshard::cli {
namespace {

namespace fs = std::filesystem;

// Of the file of --text or --tokens, which may move but not change.
constexpr const char* data_digest = "data-digest";

std::string digest_of_file(const fs::path& path) {
  constexpr std::int64_t chunk = 1 << 22;
  const InputFile file(path);
  Digest digest;
  for (std::int64_t at = 0; at < file.size(); at += chunk) {
    const Range range{at, std::min(at + chunk, file.size())};
    const std::string bytes = file.read(at, range.size());
    digest.add("data", Tensor::from_bytes({range.size()}, DType::u8, bytes.data(), range.size()),
               Slice({file.size()}).with(0, range));
  }
  return digest.hex();
}

void add_data_settings(const BatchOptions& batches, RunSettings& settings) {
  if (batches.harsh) settings["harsh"] = "";
  if (batches.tokens.empty()) {
    settings["batch"] = text(batches.batch);
    settings["seq"] = text(batches.seq);
  }
  for (const auto& [key, path] : {std::pair{"text", batches.text}, {"tokens", batches.tokens}}) {
    if (path.empty()) continue;
    settings[key] = fs::absolute(path).lexically_normal().string();
    settings[data_digest] = digest_of_file(path);
  }
}

void inherit(const RunSettings& saved, Flags& flags) {
  const bool gives_data = flags.given("--text") || flags.given("--tokens");
  for (const Flag& flag : flags.all()) {
    const auto found = saved.find(flag.name.substr(2));
    if (flag.given || found == saved.end()) continue;
    if (flag.name == "--text" || flag.name == "--tokens") {
      if (gives_data) continue;
      if (std::error_code error; !fs::exists(found->second, error)) {
        refuse("the checkpoint was trained on ", found->second, ", which is gone; give its new ",
               "place with ", flag.name);
      }
    }
    flag.parse(found->second);
  }
}

std::vector<std::string> contradictions(const RunSettings& saved, const RunSettings& now) {
  std::set<std::string> keys;
  for (const RunSettings* side : {&saved, &now}) {
    for (const auto& [key, value] : *side) keys.insert(key);
  }
  std::vector<std::string> found;
  for (const std::string& key : keys) {
    const auto shown = [&](const RunSettings& side) {
      if (!side.contains(key)) return text("no --", key);
      return text("--", key, side.at(key).empty() ? "" : " ", side.at(key));
    };
    if (key == "steps" || key == data_digest) continue;
    if ((key == "text" || key == "tokens") && saved.contains(key) && now.contains(key)) {
      if (saved.at(data_digest) == now.at(data_digest)) continue;
      found.push_back(text(shown(now), " does not hold what it was trained on"));
    } else if (shown(saved) != shown(now)) {
      found.push_back(text("it has ", shown(saved), ", where this run has ", shown(now)));
    }
  }
  return found;
}

// The weights come from the checkpoint, so only the config of a --model can contradict it.
std::optional<std::string> config_contradiction(const ModelConfig& saved,
                                                const JobOptions& options) {
  const Json given = Json::parse(options.model_source().config.json);
  const Json changes = Json::diff(Json::parse(saved.json), given);
  if (changes.empty()) return std::nullopt;
  return text("--model ", options.model, " has another config, starting with \"",
              changes[0]["path"].get<std::string>().substr(1), "\"");
}

}  // namespace

RunSettings settings_of(const JobOptions& options) {
  RunSettings settings = option_settings(options.recipe, options.layout);
  settings["steps"] = text(options.steps);
  if (options.layers) settings["layers"] = text(*options.layers);
  add_data_settings(options.batches, settings);
  return settings;
}

Job resume_job(const Checkpoint& checkpoint, JobOptions& options, Flags flags) {
  const CheckpointInfo& info = checkpoint.info();
  inherit(info.settings, flags);
  std::vector<std::string> found = contradictions(info.settings, settings_of(options));
  if (flags.given("--model")) {
    if (auto one = config_contradiction(checkpoint.model().config, options)) found.push_back(*one);
  }
  if (!found.empty()) {
    std::string list;
    for (const std::string& one : found) list += one + "; ";
    refuse("the options contradict the checkpoint: ", list,
           "leave them out to resume, or start a new run from its weights with --model");
  }
  if (options.steps < info.step) {
    refuse("--steps ", options.steps, " counts from the very first step, and the checkpoint has ",
           "done ", info.step, " already");
  }
  return options.open(flags, checkpoint.model());
}

}  // namespace goldshard::cli
