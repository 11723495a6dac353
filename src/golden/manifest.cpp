#include "golden/manifest.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "golden/file_digest.hpp"
#include "io/file.hpp"
#include "io/json.hpp"
#include "train/option_table.hpp"

namespace goldshard {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr std::int64_t max_index = std::int64_t{1} << 40;

std::string dumped(const OrderedJson& value) {
  return value.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

OrderedJson manifest_options(const Manifest& manifest) {
  // The null keeps the place of the dtype, before the steps.
  OrderedJson options{{"model", manifest.model}, {"dtype", nullptr}, {"steps", manifest.steps}};
  options.update(options_json(manifest.recipe, manifest.layout));
  options["until"] = to_string(manifest.selection.until);
  options["only"] = manifest.selection.only;
  return options;
}

OrderedJson tensor_json(const ManifestTensor& tensor) {
  Json slices = Json::array();
  for (const auto& slice : tensor.slices) slices.push_back(slice ? slice_json(*slice) : Json());
  return {{"name", tensor.name},
          {"dtype", to_string(tensor.dtype)},
          {"shape", tensor.shape},
          {"slices", slices}};
}

std::optional<Range> as_range(const Json& pair) {
  if (!pair.is_array() || pair.size() != 2) return std::nullopt;
  const auto begin = as_integer(pair[0]);
  const auto end = as_integer(pair[1]);
  if (!begin || !end || *begin < 0 || *end < *begin || *end > max_index) return std::nullopt;
  return Range{*begin, *end};
}

std::vector<Range> axis_ranges(const Json& axis, std::int64_t size, const std::string& source) {
  if (axis.is_null()) return {{0, size}};
  if (const auto range = as_range(axis)) return {*range};
  std::vector<Range> ranges;
  for (const Json& pair : axis) {
    const auto range = as_range(pair);
    if (!range) {
      refuse(source, ": an axis must be null, [begin, end] or a list of such pairs, not ",
             json_excerpt(axis));
    }
    ranges.push_back(*range);
  }
  return ranges;
}

AxisRanges ranges_of(const Json& axes, const Shape& shape, const std::string& source) {
  if (!axes.is_array() || axes.size() != shape.size()) {
    refuse(source, ": needs a list with one entry for each axis of ", shape, ", not ",
           json_excerpt(axes));
  }
  AxisRanges ranges;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    ranges.push_back(axis_ranges(axes[axis], shape[axis], source));
  return ranges;
}

std::int64_t count_at(const Json& object, const char* key) {
  const auto count = as_integer(object.at(key));
  if (!count || *count < 1 || *count > max_index)
    refuse(key, " must be from 1 to ", max_index, ", not ", json_excerpt(object.at(key)));
  return *count;
}

Selection read_selection(const Json& options) {
  const std::string until = options.value("until", "update");
  const auto phase = std::find(phase_names.begin(), phase_names.end(), until) - phase_names.begin();
  if (phase == std::ssize(phase_names))
    refuse("until must be forward, backward or update, not ", excerpt(until));
  return {static_cast<Phase>(phase), options.value("only", std::vector<std::string>())};
}

ManifestTensor read_tensor(const Json& entry, int ranks) {
  const std::string shown = excerpt(entry.at("name").get<std::string>());
  ManifestTensor tensor{entry.at("name"), parse_dtype(entry.at("dtype").get<std::string>()),
                        as_counts(entry.at("shape"), "the shape of " + shown)};
  const Slice whole(tensor.shape);
  for (const Json& axes : entry.at("slices")) {
    std::optional<Slice>& slice = tensor.slices.emplace_back();
    if (axes.is_null()) continue;
    slice = whole;
    int axis = 0;
    for (const auto& ranges : ranges_of(axes, tensor.shape, shown))
      slice = slice->with(axis++, ranges);
  }
  if (std::ssize(tensor.slices) != ranks)
    refuse(shown, " has ", tensor.slices.size(), " slices for ", ranks, " ranks");
  return tensor;
}

Manifest manifest_of(Json json) {
  const std::int64_t format = as_integer(json.at("format")).value_or(0);
  if (format < 1 || format > golden_format) {
    refuse("has format ", json_excerpt(json.at("format")),
           ", but this goldshard reads formats 1 to ", golden_format,
           "; use the version that wrote it, or write the folder again");
  }
  const Json& options = json.at("options");
  const auto [recipe, layout] = read_options(options);
  Manifest manifest{options.at("model"), recipe, layout, count_at(options, "steps"),
                    count_at(json, "optimizer_step")};
  for (const Json& entry : json.at("tensors"))
    manifest.tensors.push_back(read_tensor(entry, manifest.layout.ranks()));
  manifest.selection = read_selection(options);
  for (const Json& entry : json.value("omitted", Json::array()))
    manifest.omitted.push_back(read_tensor(entry, manifest.layout.ranks()));
  if (!json.contains("digests") && !json.contains("checksum")) return manifest;

  manifest.digests = json.at("digests");
  const Json checksum = json.at("checksum");
  json.erase("checksum");
  if (checksum != json_digest(std::move(json)))
    refuse("is damaged or was edited: it does not match its checksum; write the folder again");
  return manifest;
}

}  // namespace

// A line for each tensor, so that the file can be read and searched.
void write_manifest(const std::filesystem::path& path, const Manifest& manifest) {
  std::string out =
      text("{\n  \"format\": ", golden_format, ",\n  \"numerics\": ", numerics_version,
           ",\n  \"options\": ", dumped(manifest_options(manifest)),
           ",\n  \"optimizer_step\": ", manifest.optimizer_step,
           ",\n  \"ranks\": ", manifest.layout.ranks());
  const auto add_list = [&](const char* key, const std::vector<ManifestTensor>& tensors) {
    out += text(",\n  \"", key, "\": [");
    for (const ManifestTensor& tensor : tensors)
      out += text(out.back() == '[' ? "" : ",", "\n    ", dumped(tensor_json(tensor)));
    out += "\n  ]";
  };
  add_list("tensors", manifest.tensors);
  add_list("omitted", manifest.omitted);
  out += text(",\n  \"digests\": ", dumped(manifest.digests));
  const std::string checksum = json_digest(Json::parse(out + "}"));
  write_file(path, text(out, ",\n  \"checksum\": \"", checksum, "\"\n}\n"));
}

Manifest read_manifest(const std::filesystem::path& path) {
  Json json = read_json(path);
  try {
    return manifest_of(std::move(json));
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.<kind>] <reason>"
    refuse(path.string(),
           ": is not a golden folder's manifest:", message.substr(message.find(']') + 1));
  } catch (const InputError& error) {
    refuse(path.string(), ": ", error.what());
  }
}

AxisRanges parse_ranges(std::string_view json_text, const Shape& global_shape,
                        const std::string& source) {
  return ranges_of(parse_json(json_text, source), global_shape, source);
}

std::string rank_file_name(int rank) {
  return text("rank", rank, ".safetensors");
}

}  // namespace goldshard
