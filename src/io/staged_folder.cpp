#include "io/staged_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <set>
#include <sstream>
#include <utility>

#include "core/text.hpp"
#include "io/file.hpp"

namespace goldshard {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

// Its first line is "goldshard KIND", and each other line is a path that we wrote.
constexpr const char* list_name = ".goldshard";

fs::path staging_of(const fs::path& folder) {
  return folder.parent_path() / text(".", folder.filename().string(), ".goldshard-partial");
}

fs::path set_aside_of(const fs::path& folder) {
  return folder.parent_path() / text(folder.filename().string(), ".goldshard-previous");
}

bool is_present(const fs::path& path) {
  return fs::exists(fs::symlink_status(path));
}

bool is_vacant(const fs::path& folder) {
  return !is_present(folder) || fs::is_empty(folder);
}

bool is_mount_point(const fs::path& folder) {
#ifdef STATX_ATTR_MOUNT_ROOT  // A bind mount may be on the same device.
  struct statx status = {};
  if (::statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 &&
      (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0) {
    return true;
  }
#endif
  struct stat inner = {};
  struct stat outer = {};
  return ::stat(folder.c_str(), &inner) == 0 && ::stat(folder.parent_path().c_str(), &outer) == 0 &&
         inner.st_dev != outer.st_dev;
}

bool holds_working_folder(const fs::path& folder) {
  const fs::path working = fs::current_path();
  return std::mismatch(folder.begin(), folder.end(), working.begin(), working.end()).first ==
         folder.end();
}

// A rename would pass over the protection, and then the earlier folder could not be removed.
void refuse_if_protected(const fs::path& folder) {
  if ((fs::status(folder).permissions() & fs::perms::owner_write) == fs::perms::none ||
      ::access(folder.c_str(), R_OK | W_OK | X_OK) != 0) {
    refuse(folder.string(), ": is write-protected, so it is left alone; name another folder");
  }
}

void check_subfolders(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_symlink() || !entry.is_directory()) continue;
    if (is_mount_point(entry)) {  // Removing the earlier folder would empty it.
      refuse(entry.path().string(), ": is a mount point, so the folder that holds it cannot be",
             " replaced; name another folder");
    }
    refuse_if_protected(entry);
  }
}

std::stringstream list_in(const fs::path& folder) {
  if (!is_present(folder / list_name)) return {};
  return std::stringstream(InputFile(folder / list_name).head(1 << 24));
}

// What we wrote in `folder` before. Throws unless the folder may be replaced.
Names earlier_contents(const fs::path& folder, const std::string& kind) {
  if (!is_present(folder)) return {};
  if (!fs::is_directory(folder)) refuse(folder.string(), ": exists, and is not a folder");
  if (is_mount_point(folder) || holds_working_folder(folder)) {
    refuse(folder.string(), ": cannot be replaced in one step, because it is a mount point or the",
           " working folder is in it; name a new folder inside it");
  }
  refuse_if_protected(folder);
  if (fs::is_empty(folder)) return {};

  std::stringstream list = list_in(folder);
  std::string line;
  if (!std::getline(list, line) || line != "goldshard " + kind) {
    refuse(folder.string(), ": is neither empty nor a ", kind,
           " that goldshard wrote, so it is left alone; name another folder");
  }
  check_subfolders(folder);
  Names names{list_name};
  while (std::getline(list, line)) names.insert(line);
  return names;
}

void write_list(const fs::path& folder, const std::string& kind) {
  Names names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    names.insert(entry.path().lexically_relative(folder).string());
  }
  std::string list = text("goldshard ", kind, "\n");
  for (const std::string& name : names) list += name + "\n";
  write_file(folder / list_name, list);
}

// Hard links cost no space, and keep a log that is still being written alive.
void keep_additions(const fs::path& earlier, const Names& ours, const fs::path& staging) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(earlier)) {
    const fs::path name = entry.path().lexically_relative(earlier);
    if (ours.contains(name.string())) continue;
    const fs::path kept = staging / name;
    if (is_present(kept)) {
      refuse(entry.path().string(), ": is not goldshard's, and would be overwritten; move it away");
    }
    fs::create_directories(kept.parent_path());
    if (entry.is_symlink()) {
      fs::copy_symlink(entry, kept);
    } else if (entry.is_directory()) {
      fs::create_directory(kept, entry);
    } else if (::link(entry.path().c_str(), kept.c_str()) != 0 && errno != ENOENT) {
      fs::copy_file(entry, kept);
      sync_to_disk(kept);
    }
  }
}

// What the user wrote between `keep_additions` and the swap is only in the earlier folder.
// The commit has succeeded by now, so this must not throw.
void keep_latecomers(const fs::path& earlier, const Names& ours, const fs::path& folder) {
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(earlier, ignored), end; entry != end;
       entry.increment(ignored)) {
    const fs::path name = entry->path().lexically_relative(earlier);
    if (ours.contains(name.string()) || fs::is_directory(entry->symlink_status(ignored))) continue;
    const fs::path kept = folder / name;
    if (!fs::exists(fs::symlink_status(kept, ignored)) ||
        fs::last_write_time(kept, ignored) < entry->last_write_time(ignored)) {
      fs::create_directories(kept.parent_path(), ignored);
      fs::rename(*entry, kept, ignored);
    }
  }
}

void sync_folders(const fs::path& root) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_symlink() && entry.is_directory()) sync_to_disk(entry);
  }
  sync_to_disk(root);
}

bool exchange_folders([[maybe_unused]] const fs::path& a, [[maybe_unused]] const fs::path& b) {
#ifdef RENAME_EXCHANGE
  return ::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0;
#else
  return false;
#endif
}

// Finishes or undoes a replacement by two renames that was cut short.
void recover(const fs::path& folder) {
  const fs::path aside = set_aside_of(folder);
  if (!is_present(aside / list_name)) return;
  fs::rename(aside, is_vacant(folder) ? folder : staging_of(folder) / "previous");
}

}  // namespace

StagedFolder::StagedFolder(const fs::path& destination, std::string kind,
                           std::shared_ptr<const Claim> claim)
    : kind_(std::move(kind)), claim_(std::move(claim)) {
  if (destination.empty()) refuse("the name of the ", kind_, "'s folder is empty");
  try {
    destination_ = resolved(destination);
    staging_ = staging_of(destination_);
    (void)earlier_contents(destination_, kind_);
    open_staging();
  } catch (const fs::filesystem_error& error) {
    const std::string message =
        text(destination.string(), ": cannot be written: ", error.code().message());
    if (error.code().value() == ENOSPC || error.code().value() == EDQUOT) throw Error(message);
    throw InputError(message);
  }
}

void StagedFolder::open_staging() {
  const auto deferred = defer_signals();
  if (!claim_ || !claim_->covers(destination_)) {
    claim_ = std::make_shared<Claim>(destination_, Claim::Parents::create);
  }
  fs::create_directory(staging_);
  if (fs::is_symlink(staging_)) refuse(staging_.string(), ": is in the way; remove it");
  remove_staging_.emplace([staging = staging_] {
    std::error_code error;
    fs::remove_all(staging, error);
    if (error) fs::remove_all(staging, error);  // Another thread may just have made a subfolder.
  });
  recover(destination_);
  // Nobody had the claim, so whatever is here was left by a writer that was killed.
  for (const fs::directory_entry& entry : fs::directory_iterator(staging_)) fs::remove_all(entry);
}

void StagedFolder::commit() {
  const auto deferred = defer_signals();
  try {
    const Names earlier = earlier_contents(destination_, kind_);
    // A second try must not list the user's files, which the first may have brought in.
    if (!is_present(staging_ / list_name)) write_list(staging_, kind_);
    if (is_present(destination_)) {
      keep_additions(destination_, earlier, staging_);
      fs::permissions(staging_, fs::status(destination_).permissions());
    }
    sync_folders(staging_);
    swap_in();
    keep_latecomers(staging_, earlier, destination_);
  } catch (const fs::filesystem_error& error) {
    throw Error(text(destination_.string(), ": cannot be written: ", error.code().message()));
  }
  for (const fs::path& parent : claim_->new_parents()) sync_to_disk(parent.parent_path());
  remove_staging_.reset();
  claim_.reset();
}

void StagedFolder::commit_as(const fs::path& other) {
  destination_ = other;
  commit();
}

// Afterwards the earlier folder, if there was one, is at `staging_`.
void StagedFolder::swap_in() {
  const fs::path parent = destination_.parent_path();
  if (is_vacant(destination_)) {
    fs::rename(staging_, destination_);
  } else if (!exchange_folders(staging_, destination_)) {  // NFS cannot, for one.
    const fs::path aside = set_aside_of(destination_);
    fs::rename(destination_, aside);
    std::error_code error;
    fs::rename(staging_, destination_, error);
    sync_to_disk(parent);
    std::error_code left_for_recover;
    fs::rename(aside, error ? destination_ : staging_, left_for_recover);
    if (error) throw fs::filesystem_error("rename", error);
  }
  sync_to_disk(parent);
}

fs::path resolved(const fs::path& folder) {
  fs::path full = fs::absolute(folder);
  for (int links = 0; links < 40; ++links) {  // weakly_canonical stops at a link to nothing.
    full = fs::weakly_canonical(full);
    if (!full.has_filename()) full = full.parent_path();
    if (!fs::is_symlink(full)) break;
    full = full.parent_path() / fs::read_symlink(full);
  }
  return full;
}

std::vector<fs::path> listed_files(const fs::path& folder) {
  std::vector<fs::path> files;
  if (::access(folder.c_str(), X_OK) != 0) return files;
  std::stringstream list = list_in(folder);
  std::string line;
  std::getline(list, line);  // The kind.
  while (std::getline(list, line)) files.push_back(folder / line);
  return files;
}

fs::path rescue_name(const fs::path& destination) {
  const std::string first = resolved(destination).string() + ".rescued";
  fs::path name = first;
  for (int number = 2; is_present(name); ++number) name = text(first, "-", number);
  return name;
}

fs::path committed_folder(const fs::path& destination) {
  try {
    const fs::path folder = resolved(destination);
    const fs::path aside = set_aside_of(folder);
    return is_vacant(folder) && is_present(aside / list_name) ? aside : destination;
  } catch (const fs::filesystem_error&) {
    return destination;  // Whoever opens it will say what is wrong.
  }
}

}  // namespace goldshard
