#include "io/claim.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/text.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;

fs::path hidden_beside(const fs::path& destination) {
  std::string name = destination.filename().string();
  if (name.size() > 200) name = text(std::hash<std::string>()(name));  // A name has 255 bytes.
  return destination.parent_path() / text(".", name, ".goldshard-claim");
}

[[noreturn]] void fail() {
  throw fs::filesystem_error("Claim", std::error_code(errno, std::generic_category()));
}

}  // namespace

Claim::Claim(const fs::path& destination, Parents parents) : path_(hidden_beside(destination)) {
  const auto deferred = defer_signals();
  if (parents == Parents::create) {
    for (fs::path up = path_.parent_path(); !fs::exists(up); up = up.parent_path()) {
      parents_.push_back(up);
    }
    remove_parents_.emplace([this] {
      for (const fs::path& parent : parents_) ::rmdir(parent.c_str());
    });
    fs::create_directories(path_.parent_path());
  }

  const int flags = O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
  file_.descriptor = ::open(path_.c_str(), flags, 0666);
  if (file_.descriptor < 0) fail();
  const bool locked = ::flock(file_.descriptor, LOCK_EX | LOCK_NB) == 0;
  if ((!locked && errno == EWOULDBLOCK) || !file_.is_at(path_)) {
    refuse(destination.string(), ": is being written by another process; give another name");
  }
  remove_file_.emplace([this] {
    if (file_.is_at(path_)) ::unlink(path_.c_str());
  });
  if (!locked) {  // The file system has no locks. We go on, but share the file with nobody.
    const fs::path own = text(path_.string(), "-", ::getpid());
    fs::rename(path_, own);
    path_ = own;
  }
  if (::ftruncate(file_.descriptor, 0) != 0) fail();
}

bool Claim::covers(const fs::path& destination) const {
  return file_.is_at(hidden_beside(destination));
}

Claim::OpenFile::~OpenFile() {
  if (descriptor >= 0) ::close(descriptor);
}

bool Claim::OpenFile::is_at(const fs::path& path) const {
  struct stat open = {};
  struct stat named = {};
  return ::fstat(descriptor, &open) == 0 && ::lstat(path.c_str(), &named) == 0 &&
         open.st_dev == named.st_dev && open.st_ino == named.st_ino;
}

}  // namespace goldshard
