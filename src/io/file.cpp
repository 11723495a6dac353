#include "io/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/text.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

std::string last_failure() {
  return std::generic_category().message(errno);
}

}  // namespace

InputFile::InputFile(fs::path path)
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    const std::string reason = last_failure();
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(path_, not_a_link);
    refuse(path_.string(), ": cannot be opened: ", reason,
           not_a_link ? "" : text(" (it is a link to ", target.string(), ")"));
  }
  struct stat status = {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    refuse(path_.string(), S_ISDIR(status.st_mode)
                               ? ": is a folder, where a file is needed"
                               : ": is a pipe or device; save its contents to a file first");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() {
  ::close(descriptor_);
}

void InputFile::read(std::int64_t offset, void* destination, std::int64_t count) const {
  for (std::int64_t done = 0; done < count;) {
    const auto got =
        ::pread(descriptor_, static_cast<char*>(destination) + done, count - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) refuse(path_.string(), ": cannot be read: ", last_failure());
    if (got == 0) refuse(path_.string(), ": was cut short while it was being read");
    done += got;
  }
}

std::string InputFile::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes.data(), count);
  return bytes;
}

std::string InputFile::head(std::int64_t count) const {
  return read(0, std::min(count, size_));
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  // A rename replaces whatever has the name, so follow links and keep off devices.
  std::error_code ignored;
  if (fs::exists(path_, ignored)) {
    if (!fs::is_regular_file(path_, ignored)) {
      refuse(path_.string(), ": cannot be written: it is a folder, pipe or device");
    }
    if (fs::is_symlink(path_, ignored)) path_ = fs::canonical(path_);
  }
  if (!path_.has_filename()) refuse("\"", path_.string(), "\" is not the name of a file");

  try {
    claim_.emplace(path_, Claim::Parents::must_exist);
  } catch (const fs::filesystem_error& error) {
    const std::string reason = error.code().message();
    const bool full = error.code().value() == ENOSPC || error.code().value() == EDQUOT;
    if (full) throw Error(text(path_.string(), ": cannot be written: ", reason));
    refuse(path_.string(), ": cannot be created: ", reason);
  }
}

std::unique_ptr<OutputFile> OutputFile::spool() const {
  auto file = std::make_unique<OutputFile>(temporary_path());
  file->path_ = path_;
  return file;
}

void OutputFile::write(std::int64_t offset, const void* bytes, std::int64_t count) {
  for (std::int64_t done = 0; done < count;) {
    const auto put =
        ::pwrite(descriptor(), static_cast<const char*>(bytes) + done, count - done, offset + done);
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) fail();
    done += put;
  }
}

void OutputFile::commit() {
  if (::fsync(descriptor()) != 0) fail();
  const auto deferred = defer_signals();
  if (::rename(temporary_path().c_str(), path_.c_str()) != 0) fail();
  claim_.reset();
  sync_to_disk(path_.parent_path());
}

void OutputFile::fail() {
  const std::string reason = last_failure();
  discard();  // So that a caller who carries on cannot commit a file with a hole in it.
  throw Error(text(path_.string(), ": cannot be written: ", reason));
}

// Some file systems cannot sync a folder, and then nothing more can be done.
void sync_to_disk(const fs::path& path) {
  const int descriptor = ::open(path.empty() ? "." : path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

void write_file(const fs::path& path, std::string_view contents) {
  OutputFile file(path);
  file.write(0, contents.data(), std::ssize(contents));
  file.commit();
}

}  // namespace goldshard
