#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/flags.hpp"

namespace goldshard::cli {

enum class Request { run, help };

[[nodiscard]] bool asks_for_help(std::string_view word);

/// Gives `flags` their values from the words after a command's name, in the order in which the
/// flags were declared. A value is `--name value` or `--name=value`, and the last one counts.
/// After `--`, every word is positional. Throws InputError, unless the words ask for help.
[[nodiscard]] Request parse_arguments(std::span<const std::string> words, Flags& flags);

/// One entry of --help, wrapped to 100 columns.
[[nodiscard]] std::string help_row(std::string_view term, std::string_view meaning);
/// What --help says of a command's positional arguments and options, from its "Usage" line on.
[[nodiscard]] std::string describe_arguments(std::string_view command, const Flags& flags);

}  // namespace goldshard::cli
