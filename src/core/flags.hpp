#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <goldshard/core/dtype.hpp>

namespace goldshard {

/// One option of a command. A name without dashes is a positional argument.
struct Flag {
  std::string name;
  /// What --help calls the value. Empty for a switch.
  std::string value_name;
  std::string help;
  /// Throws InputError, without naming the flag, if the text will not do.
  std::function<void(const std::string&)> parse;
  std::string default_text = {};
  /// What its variable held when the flag was declared, for files to store. A choice has its word.
  std::variant<std::nullptr_t, bool, std::int64_t, std::uint64_t, double, std::string,
               std::vector<double>, std::vector<std::string>>
      value = nullptr;
  bool required = false;
  /// Left out of --help.
  bool hidden = false;
  bool given = false;
  /// The heading under which --help lists it, or empty for the command's own options.
  std::string group = {};

  /// Parses `argument`, and names the flag in any error.
  void take(const std::string& argument);
};

/// The least and the most that a number may be.
template <class T>
struct Bounds {
  T least;
  T most = std::numeric_limits<T>::max();
};

/// A command's options, each tied to the variable that it sets and that holds its default.
/// The program fills them from its arguments, and `judge` from the same names and values.
class Flags {
 public:
  /// Flags that are added from now on belong to this group.
  void begin_group(std::string heading) { group_ = std::move(heading); }
  void end_group() { group_.clear(); }

  Flag& add(Flag flag);
  Flag& toggle(std::string name, bool& target, std::string help);
  Flag& word(std::string name, std::string value_name, std::string& target, std::string help);
  Flag& path(std::string name, std::string value_name, std::filesystem::path& target,
             std::string help);
  Flag& number(std::string name, int& target, Bounds<int> bounds, std::string help);
  Flag& number(std::string name, std::int64_t& target, Bounds<std::int64_t> bounds,
               std::string help);
  Flag& number(std::string name, std::uint64_t& target, std::string help);
  Flag& number(std::string name, double& target, Bounds<double> bounds, std::string help);

  /// One of a few words, each standing for a value.
  template <class T>
  Flag& choice(const std::string& name, T& target,
               const std::vector<std::pair<std::string, T>>& choices, const std::string& help) {
    std::vector<std::string> words;
    std::string current;
    for (const auto& [word, value] : choices) {
      words.push_back(word);
      if (value == target) current = word;
    }
    Flag& flag = one_of(name, words, current, help,
                        [&target, choices](std::size_t i) { target = choices[i].second; });
    if (!current.empty()) flag.value = current;
    if constexpr (std::is_same_v<T, int>) flag.value = target;
    return flag;
  }

  [[nodiscard]] bool given(std::string_view name) const;
  [[nodiscard]] std::vector<Flag>& all() { return flags_; }
  [[nodiscard]] const std::vector<Flag>& all() const { return flags_; }

 private:
  Flag& one_of(std::string name, const std::vector<std::string>& words, std::string current,
               std::string help, std::function<void(std::size_t)> choose);

  std::vector<Flag> flags_;
  std::string group_;
};

/// Whole decimal numbers only: "1e3", "010x" and "" are InputErrors.
[[nodiscard]] std::int64_t parse_integer(std::string_view digits, Bounds<std::int64_t> bounds);
[[nodiscard]] double parse_real(std::string_view digits, Bounds<double> bounds);
/// From 0 up to, but not including, 1.
[[nodiscard]] double parse_fraction(std::string_view digits);
/// "1,2,3" as its three parts.
[[nodiscard]] std::vector<std::string> split_list(std::string_view list, char separator = ',');

}  // namespace goldshard
