#pragma once

#include <cstdint>
#include <string>

#include "core/table.hpp"
#include "io/status_line.hpp"

// Text for people.
namespace goldshard::cli {

/// "1.50 MiB".
[[nodiscard]] std::string in_bytes(std::int64_t count);

/// "25%".
[[nodiscard]] std::string percent(std::int64_t part, std::int64_t whole);

}  // namespace goldshard::cli
