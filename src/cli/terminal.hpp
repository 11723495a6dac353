#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/table.hpp"

// Text for people.
namespace goldshard::cli {

/// A user's text, such as a path, as one line that cannot steer a terminal: control characters
/// become \xNN, and bytes that are not UTF-8 become U+FFFD.
[[nodiscard]] std::string printable(std::string_view raw);

/// "1.50 MiB".
[[nodiscard]] std::string in_bytes(std::int64_t count);

/// "2.5 s", "12 min".
[[nodiscard]] std::string duration(double seconds);
/// "25%".
[[nodiscard]] std::string percent(std::int64_t part, std::int64_t whole);

/// One line on standard error that each `show` replaces, and that is gone at the end. It shows
/// nothing unless standard error is a terminal.
class StatusLine {
 public:
  StatusLine();
  ~StatusLine() { show(""); }
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;

  void show(const std::string& line);
  /// "3 of 10 `what`", with the time left at the pace so far.
  void count(std::int64_t done, std::int64_t all, std::string_view what);

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool is_terminal_;
  bool is_blank_ = true;
};

}  // namespace goldshard::cli
