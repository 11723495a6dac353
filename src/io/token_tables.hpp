#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/core/shape.hpp>

#include "io/file.hpp"

// What a token file holds, whatever its format, before anything is made of it.
namespace goldshard {

inline constexpr std::int64_t max_tokens = std::int64_t{1} << 22;

/// The names that are read from a token file.
inline constexpr std::array<const char*, 6> token_table_names{
    "input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "token_type_ids"};

/// Throws an InputError if `name` is not read, though it is meant to change the loss or attention.
void refuse_unread(const std::string& name, const std::string& source);

struct TokenTable {
  Shape shape{0, 0};  // [batch, seq]
  std::vector<std::int64_t> values;
};

using TokenTables = std::map<std::string, TokenTable>;

/// A stored array's shape as [batch, seq]. `place` opens an InputError's message.
[[nodiscard]] Shape table_shape(Shape stored, const std::string& place);

/// Whether the file begins as those of numpy.save do.
[[nodiscard]] bool starts_like_npy(const InputFile& file);

/// A .npy array of integers, of any width, byte order and order of axes.
[[nodiscard]] TokenTable read_npy(const InputFile& file);

/// JSON, JSON Lines or rows of numbers. Throws an InputError that names `source` and the place.
[[nodiscard]] TokenTables parse_token_text(std::string_view contents, const std::string& source);

/// One row as people type or paste it: "1,2,3", "1 2 3", "[1, 2, 3]" or "[[1 2 3]]".
[[nodiscard]] std::vector<std::int64_t> parse_token_row(std::string_view typed);

}  // namespace goldshard
