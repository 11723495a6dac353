#pragma once

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

namespace goldshard::cli {

using Json = nlohmann::ordered_json;

/// JSON has no numbers for what is not finite, so those are "nan", "inf" and "-inf".
[[nodiscard]] inline Json json_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

[[nodiscard]] inline Json json_numbers(const std::vector<double>& values) {
  Json list = Json::array();
  for (const double value : values) list.push_back(json_number(value));
  return list;
}

/// In ASCII, so that no control character of a user's text reaches a terminal.
inline void print_json(const Json& object) {
  std::cout << object.dump(2, ' ', true, Json::error_handler_t::replace) << "\n";
}

}  // namespace goldshard::cli
