#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "io/cleanup.hpp"

namespace goldshard {

/// The sole right to write a file or folder: a hidden file beside it, open, empty and locked, which
/// is removed at the end. The system drops the lock of a killed process, so the next takes over.
class Claim {
 public:
  enum class Parents { must_exist, create };

  /// Throws InputError if another has it, and a filesystem_error if the file cannot be made.
  Claim(const std::filesystem::path& destination, Parents parents);

  [[nodiscard]] int descriptor() const { return file_.descriptor; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The folders that were made for it, innermost first. They too are removed, if they are empty.
  [[nodiscard]] const std::vector<std::filesystem::path>& new_parents() const { return parents_; }
  /// False also if the hidden file has been removed since.
  [[nodiscard]] bool covers(const std::filesystem::path& destination) const;

 private:
  struct OpenFile {
    int descriptor = -1;
    ~OpenFile();
    [[nodiscard]] bool is_at(const std::filesystem::path& path) const;
  };

  std::filesystem::path path_;
  std::vector<std::filesystem::path> parents_;
  std::optional<Cleanup> remove_parents_;
  OpenFile file_;
  std::optional<Cleanup> remove_file_;
};

}  // namespace goldshard
