#include "core/flags.hpp"

#include <algorithm>
#include <charconv>

#include "core/text.hpp"

namespace goldshard {
namespace {

template <class T>
T parse(std::string_view digits, Bounds<T> bounds) {
  std::optional<T> value;
  bool open = bounds.most == std::numeric_limits<T>::max();
  if constexpr (std::is_integral_v<T>) {
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, value.emplace());
    if (error != std::errc{} || stop != end) value.reset();
    if (error == std::errc::result_out_of_range) open = false;
  } else {
    value = parse_decimal(digits);
  }
  if (value && *value >= bounds.least && *value <= bounds.most) return *value;
  refuse(
      "needs ", std::is_integral_v<T> ? "a whole" : "a finite", " number ",
      open ? text("of at least ", bounds.least) : text("from ", bounds.least, " to ", bounds.most),
      ", not \"", digits, "\"");
}

template <class T>
Flag number_flag(std::string name, T& target, Bounds<T> bounds, std::string help) {
  return {std::move(name),
          std::is_integral_v<T> ? "N" : "X",
          std::move(help),
          [&target, bounds](const std::string& digits) { target = parse(digits, bounds); },
          text(target),
          target};
}

}  // namespace

std::int64_t parse_integer(std::string_view digits, Bounds<std::int64_t> bounds) {
  return parse(digits, bounds);
}
double parse_real(std::string_view digits, Bounds<double> bounds) {
  return parse(digits, bounds);
}

double parse_fraction(std::string_view digits) {
  const double value = parse_real(digits, {0, 1});
  if (value == 1) refuse("must be below 1");
  return value;
}

std::vector<std::string> split_list(std::string_view list, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : list) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  for (std::string& part : parts) {
    part.erase(part.find_last_not_of(' ') + 1);
    part.erase(0, part.find_first_not_of(' '));
  }
  return parts;
}

void Flag::take(const std::string& argument) {
  try {
    parse(argument);
  } catch (const InputError& error) {
    refuse(name, " ", error.what());
  }
  given = true;
}

Flag& Flags::add(Flag flag) {
  flag.group = group_;
  return flags_.emplace_back(std::move(flag));
}

Flag& Flags::toggle(std::string name, bool& target, std::string help) {
  return add({std::move(name), "", std::move(help),
              [&target](const std::string&) { target = true; }, "", target});
}

Flag& Flags::word(std::string name, std::string value_name, std::string& target, std::string help) {
  return add({std::move(name), std::move(value_name), std::move(help),
              [&target](const std::string& value) { target = value; }, target});
}

Flag& Flags::path(std::string name, std::string value_name, std::filesystem::path& target,
                  std::string help) {
  return add({std::move(name), std::move(value_name), std::move(help),
              [&target](const std::string& value) {
                if (value.empty()) refuse("needs a path, and this one is empty");
                target = value;
              }});
}

Flag& Flags::number(std::string name, int& target, Bounds<int> bounds, std::string help) {
  return add(number_flag(std::move(name), target, bounds, std::move(help)));
}

Flag& Flags::number(std::string name, std::int64_t& target, Bounds<std::int64_t> bounds,
                    std::string help) {
  return add(number_flag(std::move(name), target, bounds, std::move(help)));
}

Flag& Flags::number(std::string name, std::uint64_t& target, std::string help) {
  return add(number_flag(std::move(name), target, Bounds<std::uint64_t>{0}, std::move(help)));
}

Flag& Flags::number(std::string name, double& target, Bounds<double> bounds, std::string help) {
  return add(number_flag(std::move(name), target, bounds, std::move(help)));
}

Flag& Flags::one_of(std::string name, const std::vector<std::string>& words, std::string current,
                    std::string help, std::function<void(std::size_t)> choose) {
  std::string listed;
  for (const std::string& word : words) listed += (listed.empty() ? "" : "|") + word;
  const auto parse_word = [=, choose = std::move(choose)](const std::string& value) {
    const auto found = std::find(words.begin(), words.end(), value);
    if (found == words.end()) refuse("needs one of ", listed, ", not \"", value, "\"");
    choose(found - words.begin());
  };
  return add({std::move(name), listed, std::move(help), parse_word, std::move(current)});
}

bool Flags::given(std::string_view name) const {
  return std::any_of(flags_.begin(), flags_.end(),
                     [&](const Flag& flag) { return flag.given && flag.name == name; });
}

}  // namespace goldshard
