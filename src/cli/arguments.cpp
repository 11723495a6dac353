#include "cli/arguments.hpp"

#include <algorithm>
#include <map>

#include "core/text.hpp"

namespace goldshard::cli {
namespace {

bool is_positional(const Flag& flag) {
  return flag.name[0] != '-';
}

// "-" and "-1" are values.
bool looks_like_option(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && (word[1] < '0' || word[1] > '9');
}

bool switch_is_on(const Flag& flag, const std::string& value) {
  if (value == "true" || value == "yes" || value == "on" || value == "1") return true;
  if (value == "false" || value == "no" || value == "off" || value == "0") return false;
  refuse(flag.name, " needs true or false, not \"", value, "\"");
}

}  // namespace

bool asks_for_help(std::string_view word) {
  return word == "--help" || word == "-h";
}

Request parse_arguments(std::span<const std::string> words, Flags& flags) {
  std::vector<Flag>& all = flags.all();
  std::map<std::string, std::string> values;
  std::vector<std::string> unexpected;
  bool options_ended = false;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const bool option = !options_ended && looks_like_option(word);
    if (option && asks_for_help(word)) return Request::help;
    if (option && word == "--") {
      options_ended = true;
      continue;
    }
    const std::size_t equals = word.find('=');
    const auto flag = std::find_if(all.begin(), all.end(), [&](const Flag& candidate) {
      return option ? candidate.name == word.substr(0, equals)
                    : is_positional(candidate) && !values.contains(candidate.name);
    });
    if (flag == all.end()) {
      unexpected.push_back(word);
    } else if (!option) {
      values[flag->name] = word;
    } else if (equals != std::string::npos) {
      values[flag->name] = word.substr(equals + 1);
    } else if (flag->value_name.empty()) {
      values[flag->name] = "true";
    } else if (++i < words.size()) {
      values[flag->name] = words[i];
    } else {
      refuse(word, " needs a value, ", flag->value_name, "; see --help");
    }
  }
  if (!unexpected.empty()) {
    refuse("unexpected argument ", unexpected[0], "; see --help");
  }

  for (Flag& flag : all) {
    const auto found = values.find(flag.name);
    if (found == values.end()) continue;
    if (!flag.value_name.empty()) {
      flag.take(found->second);
    } else if (switch_is_on(flag, found->second)) {
      flag.take("");
    }
  }
  for (const Flag& flag : all) {
    if (flag.required && !flag.given) refuse(flag.name, " is required; see --help");
  }
  return Request::run;
}

std::string help_row(std::string_view term, std::string_view meaning) {
  constexpr std::size_t column = 30;
  constexpr std::size_t width = 100;
  std::string rows;
  std::string line = text("  ", term);
  bool line_is_full = line.size() >= column;
  for (const std::string& word : split_list(meaning, ' ')) {
    if (line_is_full || line.size() + word.size() >= width) {
      rows += text(line, "\n");
      line.clear();
      line_is_full = false;
    }
    line.resize(std::max(column, line.size() + 1), ' ');
    line += word;
  }
  return text(rows, line, "\n");
}

std::string describe_arguments(std::string_view command, const Flags& flags) {
  std::string usage = text("Usage: goldshard ", command, " [OPTIONS]");
  std::vector<std::string> headings{"Arguments", "Options"};
  std::map<std::string, std::string> rows;
  for (const Flag& flag : flags.all()) {
    if (flag.hidden) continue;
    std::string heading = flag.group.empty() ? "Options" : flag.group;
    std::string term = text(flag.name, " ", flag.value_name);
    std::string meaning = flag.help + ".";
    if (is_positional(flag)) {
      usage += text(" ", flag.name);
      heading = "Arguments";
      term = flag.name;
    } else if (flag.required) {
      meaning += " Required.";
    }
    if (!flag.default_text.empty()) meaning += text(" Default: ", flag.default_text, ".");
    if (std::count(headings.begin(), headings.end(), heading) == 0) headings.push_back(heading);
    rows[heading] += help_row(term, meaning);
  }
  rows["Options"] += help_row("-h, --help", "Print this help.");
  usage += "\n";
  for (const std::string& heading : headings) {
    if (rows.contains(heading)) usage += text("\n", heading, ":\n", rows[heading]);
  }
  return usage;
}

}  // namespace goldshard::cli
