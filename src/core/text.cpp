#include "core/text.hpp"

#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdlib>

namespace goldshard {
namespace {

template <class T>
std::string shortest_digits(T value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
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
  const std::string terminated(digits);
  char* stop = nullptr;
  errno = 0;
  const double value = std::strtod(terminated.c_str(), &stop);
  const bool out_of_range = errno == ERANGE && (value == 0 || std::isinf(value));
  return *stop != '\0' || out_of_range ? std::nullopt : std::optional(value);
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
