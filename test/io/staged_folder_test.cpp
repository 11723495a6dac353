#include "io/staged_folder.hpp"

#include <doctest/doctest.h>

#include "io/file.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

void publish(const fs::path& path, const Names& files, const std::string& contents) {
  StagedFolder folder(path, "result");
  for (const std::string& name : files) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, contents);
  }
  folder.commit();
}

TEST_CASE("a staged folder appears only on commit, and otherwise leaves nothing") {
  const ScratchFolder scratch;
  {
    const StagedFolder folder(scratch / "new/deep/out", "result");
    write_file(folder / "a", "1");
    CHECK(!fs::exists(scratch / "new/deep/out"));
  }
  CHECK(scratch.names().empty());
  publish(scratch / "out/", {"a"}, "1");
  CHECK(scratch.names() == Names{"out"});
  CHECK(contents_of(scratch / "out/a") == "1");
}

TEST_CASE("replacing a folder drops our old files and keeps the user's") {
  const ScratchFolder scratch;
  publish(scratch / "out", {"a", "old", "sub/a"}, "1");
  scratch.write("out/notes", "mine");
  scratch.write("out/sub/notes", "also mine");
  fs::create_directory(scratch / "out/empty");
  fs::create_symlink("nowhere", scratch / "out/link");
  for (const char* contents : {"2", "3"}) {
    publish(scratch / "out", {"a", "sub/a"}, contents);
    CHECK(contents_of(scratch / "out/sub/a") == contents);
    CHECK(!fs::exists(scratch / "out/old"));
    CHECK(contents_of(scratch / "out/notes") == "mine");
    CHECK(contents_of(scratch / "out/sub/notes") == "also mine");
    CHECK(fs::is_directory(scratch / "out/empty"));
    CHECK(fs::read_symlink(scratch / "out/link") == "nowhere");
  }
  check_refused([&] { publish(scratch / "out", {"a", "notes"}, "4"); }, {"notes", "overwritten"});
  CHECK(contents_of(scratch / "out/a") == "3");
  CHECK(scratch.names() == Names{"out"});
}

TEST_CASE("an empty folder is taken, and a link to one stays a link") {
  const ScratchFolder scratch;
  SUBCASE("the folder exists") {
    fs::create_directory(scratch / "real");
  }
  SUBCASE("it does not yet") {}
  fs::create_directory_symlink("real", scratch / "link");
  for (const char* contents : {"1", "2"}) {
    publish(scratch / "link", {"a"}, contents);
    CHECK(fs::is_symlink(scratch / "link"));
    CHECK(contents_of(scratch / "real/a") == contents);
  }
}

TEST_CASE("what is not ours is refused before any work") {
  const ScratchFolder scratch;
  const auto refused = [](const fs::path& path, const Names& fragments) {
    check_refused([&] { const StagedFolder folder(path, "checkpoint"); }, fragments);
  };
  fs::create_directory(scratch / "theirs");
  scratch.write("theirs/config.json", "{}");
  scratch.write("file", "x");
  publish(scratch / "other kind", {"a"}, "1");
  refused(scratch / "theirs", {"theirs", "neither empty nor a checkpoint"});
  refused(scratch / "other kind", {"neither empty nor a checkpoint"});
  refused(scratch / "file", {"not a folder"});
  refused(scratch / "file/below", {"cannot be written"});
  refused(".", {"working folder"});
  CHECK(scratch.names() == Names{"file", "other kind", "theirs"});

  const StagedFolder first(scratch / "busy", "checkpoint");
  write_file(first / "a", "1");
  refused(scratch / "busy", {"another process"});
  CHECK(contents_of(first / "a") == "1");
}

TEST_CASE("a folder that is write-protected, or holds one that is, is left alone") {
  const ScratchFolder scratch;
  publish(scratch / "out", {"a"}, "1");
  scratch.write("out/sub/notes", "mine");
  for (const char* name : {"out", "out/sub"}) {
    fs::permissions(scratch / name, fs::perms::owner_write, fs::perm_options::remove);
    check_refused([&] { const StagedFolder folder(scratch / "out", "result"); },
                  {std::string(name) + ": is write-protected"});
    fs::permissions(scratch / name, fs::perms::owner_write, fs::perm_options::add);
  }
  CHECK(scratch.names() == Names{"out"});
}

TEST_CASE("after a failed commit the files can go elsewhere, and the user's stay the user's") {
  const ScratchFolder scratch;
  publish(scratch / "out", {"a"}, "1");
  scratch.write("out.rescued", "taken");
  scratch.write("out/b", "mine");
  StagedFolder folder(scratch / "out", "result");
  write_file(folder / "b", "2");
  check_refused([&] { folder.commit(); }, {"overwritten"});
  folder.commit_as(rescue_name(scratch / "out/"));
  CHECK(scratch.names() == Names{"out", "out.rescued", "out.rescued-2"});
  CHECK(contents_of(scratch / "out/b") == "mine");
  CHECK(contents_of(scratch / "out.rescued-2/b") == "2");
  CHECK(contents_of(scratch / "out.rescued-2/.goldshard") == "goldshard result\nb\n");
}

TEST_CASE("what a killed writer left is readable, and the next writer tidies it") {
  const ScratchFolder scratch;
  publish(scratch / "out", {"a"}, "1");
  scratch.write("out/notes", "mine");
  fs::create_directory(scratch / ".out.goldshard-partial");
  scratch.write(".out.goldshard-partial/half", "x");
  SUBCASE("before the swap") {}
  SUBCASE("between two renames") {
    fs::rename(scratch / "out", scratch / "out.goldshard-previous");
  }
  SUBCASE("between two renames, and then a script made the folder again") {
    fs::rename(scratch / "out", scratch / "out.goldshard-previous");
    fs::create_directory(scratch / "out");
  }
  SUBCASE("after both") {
    fs::copy(scratch / "out", scratch / "out.goldshard-previous");
  }

  CHECK(contents_of(committed_folder(scratch / "out") / "a") == "1");
  publish(scratch / "out", {"a"}, "2");
  CHECK(scratch.names() == Names{"out"});
  CHECK(contents_of(scratch / "out/notes") == "mine");
  CHECK(!fs::exists(scratch / "out/half"));
}

}  // namespace
}  // namespace goldshard::test
