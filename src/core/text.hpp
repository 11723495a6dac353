#pragma once

#include <concepts>
#include <string>
#include <string_view>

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

}  // namespace goldshard
