#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace goldshard {

/// A file or folder, and the option that names it. An empty path is an option that was not given.
struct NamedPath {
  std::string option;
  std::filesystem::path path;
  /// Of an output file: what it has near its start, by which an earlier run's is known.
  std::string_view signature = {};
};

/// All that a command reads and writes.
struct Paths {
  std::vector<NamedPath> inputs = {};
  std::vector<NamedPath> outputs = {};
};

/// Throws InputError if an output would replace an input, a file in an input folder, or another
/// output, under any name or link. A new file in an input folder, or an earlier run's, is no loss.
void refuse_overlap(const Paths& paths);

}  // namespace goldshard
