#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/core/shape.hpp>

// What a token file holds, whatever its format, before anything is made of it.
namespace goldshard {

inline constexpr std::int64_t max_tokens = std::int64_t{1} << 22;

/// The names that mean something in a token file. Others are passed over.
inline constexpr std::array<const char*, 5> token_table_names{
    "input_ids", "labels", "attention_mask", "position_ids", "token_type_ids"};

struct TokenTable {
  Shape shape{0, 0};  // [batch, seq]
  std::vector<std::int64_t> values;
};

using TokenTables = std::map<std::string, TokenTable>;

/// JSON, JSON Lines or rows of numbers. Throws an InputError that names `source` and the place.
[[nodiscard]] TokenTables parse_token_text(std::string_view contents, const std::string& source);

}  // namespace goldshard
