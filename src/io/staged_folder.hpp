#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/claim.hpp"

namespace goldshard {

/// A folder that appears whole or not at all. Files go to a hidden folder beside it, which `commit`
/// makes durable and swaps in, and which the destructor otherwise removes.
///
/// It replaces only an empty folder or an earlier one of the same `kind`, which it knows by a list
/// of contents named .goldshard. Whatever the user has added to that folder stays in the new one.
class StagedFolder {
 public:
  /// `kind` is a noun, such as "checkpoint". Throws InputError if `destination` cannot be written
  /// or must not be replaced, so make one before any long work. `claim` is an earlier one's.
  StagedFolder(const std::filesystem::path& destination, std::string kind,
               std::shared_ptr<const Claim> claim = {});

  /// Whoever commits again and again keeps this, so that no other writer comes in between.
  [[nodiscard]] std::shared_ptr<const Claim> claim() const { return claim_; }

  /// Where to write until `commit`, through `OutputFile`s, which are durable.
  [[nodiscard]] const std::filesystem::path& path() const { return staging_; }
  [[nodiscard]] std::filesystem::path operator/(std::string_view name) const {
    return staging_ / name;
  }

  /// If it throws, the earlier folder is as it was.
  void commit();
  /// Commits under a new name beside the destination, also after `commit` has failed.
  void commit_as(const std::filesystem::path& other);

 private:
  void open_staging();
  void swap_in();

  std::string kind_;
  std::filesystem::path destination_;
  std::filesystem::path staging_;
  std::shared_ptr<const Claim> claim_;
  std::optional<Cleanup> remove_staging_;
};

/// Where `folder` is or will be, behind all links: a rename would replace the link.
[[nodiscard]] std::filesystem::path resolved(const std::filesystem::path& folder);

/// What an earlier `StagedFolder` wrote in `folder`, and the next one there would replace.
[[nodiscard]] std::vector<std::filesystem::path> listed_files(const std::filesystem::path& folder);

/// A name beside `destination` that nothing has yet: NAME.rescued, NAME.rescued-2 and so on.
[[nodiscard]] std::filesystem::path rescue_name(const std::filesystem::path& destination);

/// Where to read what was last committed at `destination`. That is `destination` itself, unless its
/// file system cannot swap two folders and a writer was killed between the two renames.
[[nodiscard]] std::filesystem::path committed_folder(const std::filesystem::path& destination);

}  // namespace goldshard
