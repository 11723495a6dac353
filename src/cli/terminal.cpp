#include "cli/terminal.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <iostream>

#include "core/text.hpp"
#include "io/json.hpp"

namespace goldshard::cli {

std::string printable(std::string_view raw) {
  return without_controls(as_utf8(raw));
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
