#include "train/checkpoint.hpp"

#include <optional>

#include <goldshard/comm/collectives.hpp>

#include "core/text.hpp"
#include "io/json.hpp"
#include "io/staged_folder.hpp"
#include "model/weights/model_folder.hpp"
#include "train/digest.hpp"
#include "train/optimizer_file.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

constexpr int format_version = 1;
constexpr const char* checkpoint_kind = "checkpoint";
constexpr const char* info_file = "checkpoint.json";
constexpr const char* config_file = "config.json";
constexpr const char* weights_file = "model.safetensors";
constexpr const char* optimizer_file = "optimizer.safetensors";

std::vector<std::string> optimizer_names(const ModelConfig& config) {
  std::vector<std::string> names;
  for (const graph::Weight& weight : config.graph->weights) {
    if (weight.is_buffer) continue;
    for (const char* key : {".exp_avg", ".exp_avg_sq", ".step"}) names.push_back(weight.name + key);
  }
  return names;
}

std::string encode(const CheckpointInfo& info) {
  Json json{{"format", format_version},  {"numerics", numerics_version},
            {"step", info.step},         {"loss_scale", format_number(info.loss_scale)},
            {"settings", info.settings}, {"digests", info.digests}};
  for (const auto& [key, value] : info.settings) {
    if (as_utf8(value) == value) continue;
    json["settings"][key] = as_utf8(value);
    json["setting_bytes"][key] = std::vector<std::uint8_t>(value.begin(), value.end());
  }
  json["checksum"] = digest_of(info_file, json.dump());
  return json.dump(2) + "\n";
}

CheckpointInfo decode(Json json, const std::string& source) {
  if (json.at("format") != format_version) {
    refuse(source, ": has format ", json_excerpt(json["format"]),
           ", but this goldshard reads only ", format_version,
           "; use the release that wrote it, or a later one");
  }
  if (json.at("numerics") != numerics_version) {
    refuse(source, ": has numerics version ", json_excerpt(json["numerics"]),
           ", but this goldshard", " has ", numerics_version,
           " and would go on with other bits; use the release that",
           " wrote it, or start a new run from its weights with --model");
  }
  const Json checksum = json.at("checksum");
  json.erase("checksum");
  if (checksum != digest_of(info_file, json.dump())) {
    refuse(source, ": is damaged or was edited: it does not match its checksum");
  }
  RunSettings settings = json.at("settings");
  for (const auto& entry : json["setting_bytes"].items()) {
    const std::vector<std::uint8_t> bytes = entry.value();
    settings[entry.key()].assign(bytes.begin(), bytes.end());
  }
  return {.step = json.at("step"),
          .settings = settings,
          .loss_scale = Json::parse(json.at("loss_scale").get<std::string>()),
          .digests = json.at("digests")};
}

CheckpointInfo read_info(const fs::path& folder) {
  const fs::path file = folder / info_file;
  std::error_code error;
  if (!fs::exists(file, error) && !error) {
    refuse(
        folder.string(),
        fs::exists(folder, error) ? ": has no checkpoint.json" : ": does not exist",
        ", so it is not a checkpoint",
        fs::exists(folder / config_file, error) ? "; to start from its weights, use --model" : "");
  }
  try {
    return decode(read_json(file), file.string());
  } catch (const Json::exception& problem) {
    refuse(file.string(), ": is damaged: ", problem.what());
  }
}

ModelSource read_model(const fs::path& folder, const CheckpointInfo& info) {
  const fs::path file = folder / config_file;
  const auto expected = info.digests.find(config_file);
  if (expected == info.digests.end() ||
      expected->second != digest_of(config_file, InputFile(file).head(1 << 26))) {
    refuse(file.string(), ": is damaged or was edited: it does not match its digest in ",
           info_file);
  }
  return open_model(fs::path(folder / "").string(), 0);  // The slash rules out a built-in name.
}

std::optional<CheckpointInfo> readable_info(const fs::path& folder) {
  try {
    return read_info(folder);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder)
    : given_(folder),
      folder_(committed_folder(folder)),
      info_(read_info(folder_)),
      model_(read_model(folder_, info_)),
      optimizer_(folder_ / optimizer_file) {}

bool Checkpoint::is_from(const fs::path& folder) const {
  std::error_code absent;
  return fs::equivalent(given_, folder, absent);
}

void Checkpoint::verify(const std::string& file, const std::string& name,
                        const Tensor& value) const {
  const auto expected = info_.digests.find(name);
  if (expected != info_.digests.end() && expected->second == digest_of(name, value)) return;
  refuse((folder_ / file).string(), ": is damaged, or belongs to another checkpoint: \"", name,
         "\" does not match its digest in ", info_file);
}

void Checkpoint::restore(Trainer& trainer, const Group& world) const {
  int turn = 0;
  const auto is_my_turn = [&] { return turn++ % world.size() == world.rank(); };
  for (const graph::Weight& weight : model_.config.graph->weights) {
    if (is_my_turn())
      verify(weights_file, weight.name, model_.read(weight.name, Slice(weight.shape)));
  }
  for (const std::string& name : optimizer_names(model_.config)) {
    if (is_my_turn()) verify(optimizer_file, name, optimizer_.read(name));
  }
  barrier(world, {.tag = "checkpoint verified"});
  load_optimizer(trainer.optimizer(), optimizer_, info_.loss_scale);
}

Saver::Saver(fs::path folder, bool overwrite, const std::optional<Checkpoint>& resumed, Group world)
    : folder_(std::move(folder)), overwrite_(overwrite), world_(std::move(world)) {
  if (!world_.is_main()) return;
  claim_ = StagedFolder(folder_, checkpoint_kind).claim();
  if (resumed && resumed->is_from(folder_)) own_ = resumed->info();
  refuse_foreign();
}

// A damaged checkpoint counts too, since its weights may be whole.
bool Saver::would_replace() const {
  std::error_code absent;
  return world_.is_main() && (fs::exists(folder_ / weights_file, absent) ||
                              fs::exists(folder_ / optimizer_file, absent));
}

void Saver::refuse_foreign() const {
  if (overwrite_ || !would_replace()) return;
  const std::optional<CheckpointInfo> found = readable_info(folder_);
  if (found && found == own_) return;
  refuse(folder_.string(), ": holds another run's checkpoint",
         found ? text(", of step ", found->step) : "",
         "; continue it with --resume, replace it with --overwrite, or name another folder");
}

// Rank 0's side of a save. `gather` must be called in the order that the other ranks expect.
fs::path Saver::write(const SaveRequest& request, double loss_scale, const Gather& gather) {
  // The folder was fit before the first step. Whatever has happened to it since, keep the work.
  std::optional<StagedFolder> folder;
  std::string objection;
  try {
    folder.emplace(folder_, checkpoint_kind, claim_);
  } catch (const InputError& error) {
    objection = error.what();
    folder.emplace(rescue_name(folder_), checkpoint_kind);
  }

  CheckpointInfo info{request.step, request.settings, loss_scale};
  info.digests[config_file] = digest_of(config_file, request.config.json);
  const auto take = [&](const std::string& name, const Slice& = Slice(Shape())) {
    Tensor whole = gather(name);
    info.digests[name] = digest_of(name, whole);
    return whole;
  };
  write_model_folder(folder->path(), {request.config, take});
  SafetensorsWriter optimizer(*folder / optimizer_file);
  for (const std::string& name : optimizer_names(request.config)) optimizer.add(name, take(name));
  optimizer.commit();
  write_file(*folder / info_file, encode(info));

  try {
    if (objection.empty() && !request.diverged) {
      refuse_foreign();
      folder->commit();
      own_ = info;
      return folder_;
    }
  } catch (const Error& error) {
    objection = error.what();
  }
  fs::path rescued = rescue_name(folder_);
  folder->commit_as(rescued);
  if (request.diverged) return rescued;
  throw Error(text(objection, ". Step ", request.step, " was saved to ", rescued.string()));
}

fs::path Saver::save(const SaveRequest& request, const Trainer& trainer) {
  Trace mine = optimizer_records(trainer.optimizer());
  for (const Parameter& parameter : trainer.parameters()) mine.push_back(master_of(parameter));
  const auto gather = [&](const std::string& name) { return gather_whole(mine, name, world_); };
  fs::path place;
  if (world_.is_main()) {
    place = write(request, trainer.optimizer().loss_scale(), gather);
  } else {
    for (const graph::Weight& weight : request.config.graph->weights) gather(weight.name);
    for (const std::string& name : optimizer_names(request.config)) gather(name);
  }
  barrier(world_, {.tag = "checkpoint saved"});  // If rank 0 failed, all do.
  return place;
}

}  // namespace goldshard
