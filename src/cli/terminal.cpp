#include "cli/terminal.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "core/text.hpp"
#include "io/json.hpp"
#include "io/text_file.hpp"

namespace goldshard::cli {
namespace {

// The bytes of a first character that steers a terminal, or 0: the controls, and what breaks or
// reverses a line.
std::size_t control_size(std::string_view utf8) {
  constexpr std::array<std::array<std::string_view, 2>, 4> ranges{
      {{"\x7f", "\x7f"},
       {"\xc2\x80", "\xc2\x9f"},
       {"\xe2\x80\xa8", "\xe2\x80\xae"},
       {"\xe2\x81\xa6", "\xe2\x81\xa9"}}};
  for (const auto& [first, last] : ranges) {
    const std::string_view start = utf8.substr(0, first.size());
    if (start >= first && start <= last) return first.size();
  }
  return utf8 < " " ? 1 : 0;
}

}  // namespace

std::string printable(std::string_view raw) {
  const std::string utf8 = as_utf8(raw);
  std::string out;
  for (std::size_t at = 0; at < utf8.size();) {
    const std::size_t size = control_size(std::string_view(utf8).substr(at));
    out += size == 0 ? utf8.substr(at, 1) : excerpt(utf8.substr(at, size)).substr(1, 4 * size);
    at += std::max<std::size_t>(size, 1);
  }
  return out;
}

std::string in_bytes(std::int64_t count) {
  if (count < 1024) return std::to_string(count) + " B";
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(count) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fixed(value, value < 10 ? 2 : value < 100 ? 1 : 0) + " " + units.at(unit);
}

std::string duration(double seconds) {
  if (seconds < 99.5) return fixed(seconds, seconds < 9.95 ? 1 : 0) + " s";
  return seconds < 99.5 * 60 ? fixed(seconds / 60, 0) + " min" : fixed(seconds / 3600, 1) + " h";
}

std::string percent(std::int64_t part, std::int64_t whole) {
  return fixed(whole == 0 ? 0 : 100 * static_cast<double>(part) / static_cast<double>(whole), 0) +
         "%";
}

StatusLine::StatusLine() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

void StatusLine::count(std::int64_t done, std::int64_t all, std::string_view what) {
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start_;
  std::string line = text(done, " of ", all, " ", what);
  if (done > 0 && spent.count() >= 1) {
    line +=
        text(", about ",
             duration(spent.count() * static_cast<double>(all - done) / static_cast<double>(done)),
             " left");
  }
  show(line);
}

void StatusLine::show(const std::string& line) {
  if (!is_terminal_ || (is_blank_ && line.empty())) return;
  winsize size{};  // A line that wraps could not be replaced.
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  std::cerr << "\r" + printable(line).substr(0, known ? size.ws_col - 1 : 79) + "\033[K"
            << std::flush;
  is_blank_ = line.empty();
}

}  // namespace goldshard::cli
