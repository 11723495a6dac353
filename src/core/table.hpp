#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Figures in columns, for people.

namespace goldshard {

/// "1,234,567".
[[nodiscard]] std::string with_commas(std::int64_t count);
[[nodiscard]] std::string fixed(double value, int decimals);

using Row = std::vector<std::string>;

/// Rows as indented columns. `alignment` has an 'l' or an 'r' for each.
[[nodiscard]] std::string table(const std::vector<Row>& rows, std::string_view alignment);

}  // namespace goldshard
