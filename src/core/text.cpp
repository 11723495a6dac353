#include "core/text.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <clocale>
#include <cmath>
#include <cstdlib>

namespace goldshard {
namespace {

template <class T>
std::string shortest_digits(T value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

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

std::string format_number(double value) {
  return shortest_digits(value);
}
std::string format_number(float value) {
  return shortest_digits(value);
}

std::optional<double> parse_decimal(std::string_view digits) {
  // strtod would also take a space or a plus in front, hexadecimal, "inf" and "nan".
  const bool plain = digits.find_first_not_of("0123456789.eE+-") == std::string_view::npos;
  if (!plain || digits.empty() || digits.starts_with('+')) return std::nullopt;
  // The process's locale may have a decimal comma, and libc++ has no from_chars for doubles.
  static auto* const with_a_point = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string terminated(digits);
  char* stop = nullptr;
  errno = 0;
  const double value = strtod_l(terminated.c_str(), &stop, with_a_point);
  const bool out_of_range = errno == ERANGE && (value == 0 || std::isinf(value));
  return *stop != '\0' || out_of_range ? std::nullopt : std::optional(value);
}

std::string without_controls(std::string_view utf8) {
  std::string out;
  for (std::size_t at = 0; at < utf8.size();) {
    const std::size_t size = control_size(utf8.substr(at));
    out +=
        size == 0 ? std::string(1, utf8[at]) : excerpt(utf8.substr(at, size)).substr(1, 4 * size);
    at += std::max<std::size_t>(size, 1);
  }
  return out;
}

std::string excerpt(std::string_view piece) {
  constexpr std::size_t longest = 120;
  constexpr std::string_view digits = "0123456789abcdef";
  std::string out(1, '"');
  for (const char c : piece.substr(0, longest)) {
    const auto byte = static_cast<std::uint8_t>(c);
    out += byte >= ' ' && byte <= '~' ? text(c) : text("\\x", digits[byte / 16], digits[byte % 16]);
  }
  return out + (piece.size() > longest ? "...\"" : "\"");
}

}  // namespace goldshard
