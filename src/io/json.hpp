#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include <goldshard/core/slice.hpp>

namespace goldshard {

using Json = nlohmann::json;

inline constexpr std::int64_t max_json_depth = 64;
inline constexpr std::int64_t max_json_values = std::int64_t{1} << 22;
inline constexpr std::int64_t max_dimensions = 64;

/// Throws InputError if the text has too many levels or values. It builds nothing, and so is quick.
/// Returns how many brackets are still open at the end.
std::int64_t check_json_limits(std::string_view json_text, std::string_view source);

/// Python writes NaN and Infinity bare, which is not JSON. This gives them the form that
/// transformers 5 does: {"__float__": "NaN"}.
[[nodiscard]] std::string with_tagged_floats(std::string_view json_text);

/// Throws an InputError that names `source` on bad syntax, on one key with two different values,
/// and past a limit.
[[nodiscard]] Json parse_json(std::string_view json_text, std::string_view source);

/// `parse_json` of `read_text`.
[[nodiscard]] Json read_json(const std::filesystem::path& path);

/// The value, if it is a whole number that fits; 3.0 counts.
[[nodiscard]] std::optional<std::int64_t> as_integer(const Json& value);

/// A list such as a shape, of at most `max_dimensions` counts. `name` opens an InputError's
/// message.
[[nodiscard]] std::vector<std::int64_t> as_counts(const Json& list, std::string_view name);

/// For each axis, a list of [begin, end].
[[nodiscard]] Json slice_json(const Slice& slice);

/// With U+FFFD in the place of bytes that are not UTF-8, as a path's may be.
[[nodiscard]] std::string as_utf8(std::string_view bytes);

/// The value as JSON, short enough for a message.
[[nodiscard]] std::string json_excerpt(const Json& value);

}  // namespace goldshard
