#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace goldshard {

/// A user's text, such as a path, as one line that cannot steer a terminal: control characters
/// become \xNN, and bytes that are not UTF-8 become U+FFFD.
[[nodiscard]] std::string printable(std::string_view raw);

/// "2.5 s", "12 min".
[[nodiscard]] std::string duration(double seconds);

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
  /// The same, for work that is usually quick. Several counts may follow each other.
  void count_if_due(std::int64_t done, std::int64_t all, std::string_view what);
  /// For such work: whether it has taken a second, and the line is due again.
  [[nodiscard]] bool is_due();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double due_ = 1;  // In seconds from then.
  bool is_terminal_;
  bool is_blank_ = true;
};

}  // namespace goldshard
