#include "support/files.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include <doctest/doctest.h>
#include <goldshard/core/error.hpp>

namespace goldshard::test {

namespace fs = std::filesystem;

ScratchFolder::ScratchFolder() {
  std::string pattern = fs::temp_directory_path() / "goldshard café XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) throw Error("cannot create " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path ScratchFolder::write(std::string_view name, std::string_view contents) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  fs::remove(file);  // Some file systems flush a file that is rewritten in place, which is slow.
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

std::vector<std::string> ScratchFolder::names() const {
  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(path_)) found.push_back(entry.path().filename());
  std::sort(found.begin(), found.end());
  return found;
}

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

void check_refused(const std::function<void()>& action, const std::vector<std::string>& fragments) {
  try {
    action();
    FAIL_CHECK("nothing was refused, where a message should hold: " << fragments.back());
  } catch (const InputError& error) {
    const std::string message = error.what();
    for (const std::string& fragment : fragments) {
      CHECK_MESSAGE(message.find(fragment) != std::string::npos, message, " lacks ", fragment);
    }
  }
}

std::string mutated(std::string bytes, std::mt19937& random) {
  constexpr std::array words{"0", "-",  "1e9", "9223372036854775808", "null", "[", "]", "{}",
                             ",", "\"", "\n"};
  for (auto edits = 1 + random() % 2; edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = random() % bytes.size();
    const std::size_t length = 1 + random() % 4;
    switch (random() % 5) {
      case 0:
        bytes[at] = static_cast<char>(random());
        break;
      case 1:
        bytes[at] = static_cast<char>('0' + random() % 10);
        break;
      case 2:
        bytes.erase(at, length);
        break;
      case 3:
        bytes.insert(at, bytes.substr(at, length));
        break;
      default:
        bytes.replace(at, length - 1, words[random() % words.size()]);
    }
  }
  return bytes;
}

}  // namespace goldshard::test
