#include "core/text.hpp"

#include <array>
#include <charconv>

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

}  // namespace goldshard
