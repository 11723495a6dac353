#include "io/overlap.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "io/file.hpp"
#include "io/staged_folder.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

// Also for a path that does not exist yet. Empty if it cannot be reached, and so not written.
fs::path real_path(const fs::path& path) {
  try {
    return resolved(path);
  } catch (const fs::filesystem_error&) {
    return {};
  }
}

bool lies_in(fs::path path, const fs::path& folder) {
  for (; path.has_relative_path(); path = path.parent_path()) {
    if (is_same(path.parent_path(), folder)) return true;
  }
  return false;
}

// The input, and its entries down to `depth`. They may be links to anywhere, as in the Hub's cache.
std::vector<fs::path> parts_of(const fs::path& input, int depth) {
  std::vector<fs::path> parts{input};
  std::error_code error;
  for (fs::directory_iterator entry(input, error), end; depth > 0 && entry != end;
       entry.increment(error)) {
    for (fs::path& part : parts_of(*entry, depth - 1)) parts.push_back(std::move(part));
  }
  return parts;
}

bool destroys(const NamedPath& output, const fs::path& input) {
  const fs::path target = real_path(output.path);
  const auto is_among = [](const std::vector<fs::path>& parts, const fs::path& path) {
    return std::any_of(parts.begin(), parts.end(),
                       [&](const fs::path& part) { return is_same(part, path); });
  };
  if (is_same(target, input)) return true;
  std::error_code absent;
  if (fs::is_directory(target, absent)) {  // It keeps whatever the user has added to it.
    const std::vector<fs::path> parts = parts_of(input, 1);
    const std::vector<fs::path> lost = listed_files(target);
    return std::any_of(lost.begin(), lost.end(),
                       [&](const fs::path& file) { return is_among(parts, file); });
  }
  if (!fs::is_regular_file(target, absent)) {  // New tensors would be read as the folder's own.
    return target.extension() == ".safetensors" && is_same(target.parent_path(), input);
  }
  // A golden folder has its model one level down.
  if (!lies_in(target, input) && !is_among(parts_of(input, 2), target)) return false;
  return output.signature.empty() ||
         InputFile(target).head(512).find(output.signature) == std::string::npos;
}

}  // namespace

void refuse_overlap(const Paths& paths) {
  for (const NamedPath& output : paths.outputs) {
    if (output.path.empty()) continue;
    for (const NamedPath& input : paths.inputs) {
      if (input.path.empty() || !destroys(output, input.path)) continue;
      refuse(output.option, " would overwrite ", input.path.string(),
             fs::is_directory(input.path) ? " or a part of it" : "", ", which is read as ",
             input.option, "; name another path than ", output.path.string());
    }
    for (const NamedPath& other : paths.outputs) {
      if (&other == &output || other.path.empty()) continue;
      if (real_path(other.path) == real_path(output.path))
        refuse(output.option, " and ", other.option, " both name ", output.path.string());
    }
  }
}

}  // namespace goldshard
