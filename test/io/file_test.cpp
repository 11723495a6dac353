#include "io/file.hpp"

#include <sys/stat.h>

#include <doctest/doctest.h>

#include "io/text_file.hpp"
#include "support/files.hpp"

namespace goldshard::test {
namespace {

using namespace std::string_literals;
namespace fs = std::filesystem;

std::string text_of(const std::string& bytes) {
  return read_text(InputFile(ScratchFolder().write("x", bytes)));
}

TEST_CASE("what is not a regular file is neither read nor replaced") {
  const ScratchFolder folder;
  REQUIRE(::mkfifo((folder / "pipe").c_str(), 0600) == 0);
  fs::create_symlink("../blobs/1f", folder / "link");
  check_refused([&] { InputFile file(folder / "none"); }, {"none: ", "No such file"});
  check_refused([&] { InputFile file(folder / "link"); }, {"link to ../blobs/1f"});
  check_refused([&] { InputFile file(folder / "pipe"); }, {"is a pipe"});
  check_refused([&] { InputFile file(folder.path()); }, {"is a folder"});
  check_refused([&] { write_file(folder / "pipe", "x"); }, {"cannot be written"});
  check_refused([&] { write_file(folder.path(), "x"); }, {"cannot be written"});
  check_refused([&] { write_file(folder / "none/x", "x"); }, {"none/x: cannot be created"});
  CHECK(folder.names() == std::vector{"link"s, "pipe"s});
}

TEST_CASE("an output file appears only on commit, and is written through a link") {
  const ScratchFolder folder;
  fs::create_symlink(folder.write("target", "old"), folder / "link");
  OutputFile file(folder / "link");
  file.write(0, "new", 3);
  CHECK(contents_of(folder / "target") == "old");
  file.commit();
  CHECK(contents_of(folder / "target") == "new");
  CHECK(fs::is_symlink(folder / "link"));
  CHECK(folder.names() == std::vector{"link"s, "target"s});
}

TEST_CASE("a file has one writer at a time, who takes over what a killed one left") {
  const ScratchFolder folder;
  const std::string name(255, 'n');
  const fs::path hidden = OutputFile(folder / name).temporary_path();
  folder.write(hidden.filename().string(), "left by a killed writer");
  OutputFile file(folder / name);
  file.write(0, "1", 1);
  check_refused([&] { write_file(folder / name, "22"); }, {"being written by another process"});
  file.commit();
  CHECK(contents_of(folder / name) == "1");
  CHECK(folder.names() == std::vector{name});
}

TEST_CASE("text is decoded by its byte-order mark") {
  CHECK(text_of("\xef\xbb\xbf"
                "1é") == "1é");
  CHECK(text_of("\xff\xfe"
                "1\0\xe9\0\xac\x20\x3d\xd8\0\xde"s) == "1é€😀");
  CHECK(text_of("\xfe\xff\0"
                "1\0\xe9\x20\xac\xd8\x3d\xde\0"s) == "1é€😀");
  CHECK(text_of("\xff\xfe") == "");
  CHECK(text_of("\xff\xfe\xac\x20\xac\x20") == "€€");
  CHECK(text_of("\xfe\xff\xd8\x3d\0x\xde\0\0y\xd8\x3d"s) == "\xffx\xffy\xff");  // Halves of pairs.
  check_refused([] { text_of("1\0 \0"s); }, {"not text"});
}

TEST_CASE("a text file past the limit is refused unread") {
  const ScratchFolder folder;
  fs::resize_file(folder.write("x", ""), max_text_bytes + 1);
  check_refused([&] { (void)read_text(InputFile(folder / "x")); }, {"limit", "67108864"});
}

TEST_CASE("a decimal number is the whole text, and is in a double's range") {
  CHECK(parse_decimal("-1.5E+3") == -1500);
  CHECK(parse_decimal(".1") == 0.1);
  CHECK(parse_decimal("5.") == 5);
  CHECK(parse_decimal("0e-999") == 0);
  CHECK(parse_decimal("5e-324") == 0x1p-1074);
  for (const std::string other :
       {"", "-", ".", "+1", " 1", "1 ", "1e", "1-2", "0x10", "inf", "nan", "1e999", "1e-999"}) {
    CAPTURE(other);
    CHECK_FALSE(parse_decimal(other).has_value());
  }
}

TEST_CASE("an excerpt is short and printable") {
  CHECK(excerpt("a\x1b\n") == R"("a\x1b\x0a")");
  CHECK(excerpt(std::string(1000, 'a')) == '"' + std::string(120, 'a') + "...\"");
}

}  // namespace
}  // namespace goldshard::test
