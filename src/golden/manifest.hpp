#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/core/slice.hpp>

#include "golden/selection.hpp"
#include "train/job.hpp"

namespace goldshard {

/// What is written. Earlier formats lack keys, which are read as their defaults.
inline constexpr int golden_format = 4;

struct ManifestTensor {
  std::string name;
  DType dtype;
  Shape shape;
  /// For each rank, what its file holds: nothing, if the tensor belongs to another stage.
  std::vector<std::optional<Slice>> slices;
};

/// What a golden folder's manifest.json says.
struct Manifest {
  std::string model;
  Recipe recipe = {};
  Layout layout = {};
  /// The folder holds the last of these.
  std::int64_t steps = 1;
  /// Adam's count after that step: fewer, if earlier steps overflowed.
  std::int64_t optimizer_step = 1;
  /// In execution order.
  std::vector<ManifestTensor> tensors = {};
  /// The `file_digest` of each other file, by its path in the folder. Older folders have none.
  std::map<std::string, std::string> digests = {};
  Selection selection = {};
  /// What the step made and --only left out. No file holds these.
  std::vector<ManifestTensor> omitted = {};
};

void write_manifest(const std::filesystem::path& path, const Manifest& manifest);
/// Throws an InputError that names the file and the key.
[[nodiscard]] Manifest read_manifest(const std::filesystem::path& path);

/// For each axis, the global indices that a local tensor holds, end to end. Unlike those of a
/// `Slice`, they may run past the end of the axis, into padding.
using AxisRanges = std::vector<std::vector<Range>>;

/// Reads a slice as manifests and dumps write it: a JSON list that has for each axis null (all of
/// it), [begin, end], or a list of such pairs. `source` opens the message of an InputError.
[[nodiscard]] AxisRanges parse_ranges(std::string_view json_text, const Shape& global_shape,
                                      const std::string& source);

[[nodiscard]] std::string rank_file_name(int rank);

}  // namespace goldshard
