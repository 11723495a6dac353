#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace goldshard {

using Json = nlohmann::json;

inline constexpr std::int64_t max_json_depth = 64;
inline constexpr std::int64_t max_json_values = std::int64_t{1} << 22;

/// Throws an InputError that names `source` on bad syntax, on one key with two different values,
/// and as soon as a limit is passed.
[[nodiscard]] Json parse_json(std::string_view json_text, std::string_view source);

/// `parse_json` of `read_text`.
[[nodiscard]] Json read_json(const std::filesystem::path& path);

/// The value, if it is a whole number that fits; 3.0 counts.
[[nodiscard]] std::optional<std::int64_t> as_integer(const Json& value);

/// The value as JSON, short enough for a message.
[[nodiscard]] std::string json_excerpt(const Json& value);

}  // namespace goldshard
