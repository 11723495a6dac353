#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "io/safetensors.hpp"

namespace goldshard {

// Inline, since only the tests of the program link src/io.
[[nodiscard]] inline std::map<std::string, Tensor> read_safetensors(
    const std::filesystem::path& path) {
  const SafetensorsReader reader(path);
  std::map<std::string, Tensor> tensors;
  for (const std::string& name : reader.names()) tensors.emplace(name, reader.read(name));
  return tensors;
}

}  // namespace goldshard

namespace goldshard::test {

/// A new folder that is removed at the end of the scope. Its name has a space and an accent, so
/// every test that uses it also tries such a path.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path operator/(std::string_view name) const {
    return path_ / name;
  }

  /// Creates or replaces a file, and returns its path.
  std::filesystem::path write(std::string_view name, std::string_view contents) const;
  /// Sorted, with hidden files included.
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  std::filesystem::path path_;
};

[[nodiscard]] std::string contents_of(const std::filesystem::path& path);

/// Checks that `action` throws an InputError whose message holds each of `fragments`.
void check_refused(const std::function<void()>& action, const std::vector<std::string>& fragments);

/// `bytes` after a few random edits: changed, dropped, repeated or inserted pieces.
[[nodiscard]] std::string mutated(std::string bytes, std::mt19937& random);

}  // namespace goldshard::test
