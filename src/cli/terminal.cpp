#include "cli/terminal.hpp"

#include <array>

#include "core/text.hpp"

namespace goldshard::cli {

std::string in_bytes(std::int64_t count) {
  if (count < 1024) return std::to_string(count) + " B";
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(count) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fixed(value, value < 10 ? 2 : value < 100 ? 1 : 0) + " " + units.at(unit);
}

std::string percent(std::int64_t part, std::int64_t whole) {
  return fixed(whole == 0 ? 0 : 100 * static_cast<double>(part) / static_cast<double>(whole), 0) +
         "%";
}

}  // namespace goldshard::cli
