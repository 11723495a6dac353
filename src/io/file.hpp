#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/claim.hpp"

namespace goldshard {

/// An open regular file. Reads name their offset, so threads can share it. It is not mapped into
/// memory, because a mapped file that shrinks kills the process.
class InputFile {
 public:
  /// Throws an InputError that says why `path` cannot be read.
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Reads exactly `count` bytes, or throws InputError.
  void read(std::int64_t offset, void* destination, std::int64_t count) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;
  /// The first `count` bytes, or all if there are fewer.
  [[nodiscard]] std::string head(std::int64_t count) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::int64_t size_ = 0;
};

/// A file that appears whole or not at all: bytes go to the hidden file of a `Claim` on `path`,
/// which `commit` renames.
class OutputFile {
 public:
  /// Throws InputError if nothing can be written at `path`, or another process is writing it.
  explicit OutputFile(std::filesystem::path path);
  /// A draft of this file. Its errors name this file, and its `commit` takes this file's place.
  [[nodiscard]] std::unique_ptr<OutputFile> spool() const;

  /// These two throw an Error with the system's reason, such as a full disk.
  void write(std::int64_t offset, const void* bytes, std::int64_t count);
  void commit();
  /// Removes what was written, as the destructor would.
  void discard() { claim_.reset(); }

  [[nodiscard]] const std::filesystem::path& temporary_path() const {
    return claim_.value().path();
  }

 private:
  [[nodiscard]] int descriptor() const { return claim_ ? claim_->descriptor() : -1; }
  [[noreturn]] void fail();

  std::filesystem::path path_;
  std::optional<Claim> claim_;
};

/// Makes a file's contents, or a folder's names, survive a power cut.
void sync_to_disk(const std::filesystem::path& path);

/// Writes `contents` through an `OutputFile`.
void write_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace goldshard
