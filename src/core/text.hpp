#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/core/dtype.hpp>
#include <goldshard/core/error.hpp>
#include <goldshard/core/shape.hpp>

namespace goldshard {

/// The shortest digits that read back as `value`.
[[nodiscard]] std::string format_number(double value);
[[nodiscard]] std::string format_number(float value);

namespace detail {
inline void append(std::string& out, std::string_view piece) {
  out += piece;
}
inline void append(std::string& out, const char* piece) {
  out += piece;
}
inline void append(std::string& out, char piece) {
  out += piece;
}
inline void append(std::string& out, DType piece) {
  out += to_string(piece);
}
inline void append(std::string& out, const Shape& piece) {
  out += to_string(piece);
}
inline void append(std::string& out, Range piece) {
  out += to_string(piece);
}
void append(std::string& out, std::integral auto piece) {
  out += std::to_string(piece);
}
void append(std::string& out, std::floating_point auto piece) {
  out += format_number(piece);
}
}  // namespace detail

/// Joins strings, numbers, dtypes, shapes and ranges.
template <class... Pieces>
[[nodiscard]] std::string text(const Pieces&... pieces) {
  std::string out;
  (detail::append(out, pieces), ...);
  return out;
}

/// Throws an InputError with the joined pieces as its message.
template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Pieces&... pieces) {
  throw InputError(text(pieces...));
}

/// The value, if all of `digits` is a decimal number such as -1.5e+3 that a double can hold.
[[nodiscard]] std::optional<double> parse_decimal(std::string_view digits);

/// One line that cannot steer a terminal: control characters become \xNN.
[[nodiscard]] std::string without_controls(std::string_view utf8);

/// A piece of a file, made fit for a message: in quotes, short, and in printable ASCII.
[[nodiscard]] std::string excerpt(std::string_view piece);

/// How many names or tensors a report lists.
inline constexpr std::size_t most_listed = 8;

/// "a, b, c and 2 more". Names from a user's file must be shown by `excerpt`.
template <class T, class Show = std::identity>
[[nodiscard]] std::string listed(const std::vector<T>& items, Show show = {},
                                 std::size_t most = 3) {
  std::string out;
  for (std::size_t i = 0; i < items.size() && i < most; ++i)
    out += text(i == 0 ? "" : ", ", show(items[i]));
  return items.size() > most ? text(out, " and ", items.size() - most, " more") : out;
}

}  // namespace goldshard
