#include "io/status_line.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

#include "core/table.hpp"
#include "core/text.hpp"
#include "io/json.hpp"

namespace goldshard {

std::string printable(std::string_view raw) {
  return without_controls(as_utf8(raw));
}

std::string duration(double seconds) {
  if (seconds < 99.5) return fixed(seconds, seconds < 9.95 ? 1 : 0) + " s";
  return seconds < 99.5 * 60 ? fixed(seconds / 60, 0) + " min" : fixed(seconds / 3600, 1) + " h";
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

void StatusLine::count_if_due(std::int64_t done, std::int64_t all, std::string_view what) {
  if (is_due()) show(text("judging: ", done, " of ", all, " ", what));
}

bool StatusLine::is_due() {
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start_;
  if (spent.count() < due_) return false;
  due_ = spent.count() + 0.1;
  return true;
}

}  // namespace goldshard
