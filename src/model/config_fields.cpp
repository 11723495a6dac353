#include "model/config_fields.hpp"

#include <algorithm>

namespace goldshard::models {

const Json* Config::find(const std::string& key) const {
  for (const Json* object : {given_, defaults_}) {
    if (object->contains(key) && !(*object)[key].is_null()) return &(*object)[key];
  }
  return nullptr;
}

bool Config::has(const std::string& key) const {
  return is_given(key) ? !(*given_)[key].is_null() : find(key) != nullptr;
}

bool Config::is_set(const std::string& key) const {
  return has(key) && !at(key).empty() && at(key) != false && at(key) != 0;
}

const Json& Config::at(const std::string& key) const {
  if (const Json* value = find(key)) return *value;
  if (!is_given(key)) refuse(prefix_, key, " is missing");
  return (*given_)[key];
}

std::string Config::remark(const std::string& key, const std::string& reason) const {
  return text(prefix_, key, " is ", is_given(key) ? json_excerpt((*given_)[key]) : "not given",
              "; ", reason);
}

std::int64_t Config::size(const std::string& key, std::optional<std::int64_t> fallback,
                          std::int64_t limit) const {
  const auto value = find(key) == nullptr && fallback ? *fallback : as_integer(at(key)).value_or(0);
  if (value < 1 || value > limit) reject(key, "it must be a whole number from 1 to ", limit);
  return value;
}

std::int64_t Config::count(const std::string& key) const {
  const std::int64_t value = as_integer(at(key)).value_or(-1);
  if (value < 0) reject(key, "it must be a whole number from 0");
  return value;
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  if (find(key) == nullptr && fallback) return *fallback;
  const double value = at(key).is_number() ? at(key).get<double>() : -1;
  if (value < 0 || value > 1e38) reject(key, "it must be a number from 0 to 1e38");
  return value;
}

double Config::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value < 1e-38) reject(key, "it must be above 0");
  return value;
}

bool Config::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback && !is_given(key);
  if (!at(key).is_boolean() && at(key) != 0 && at(key) != 1) reject(key, "use true or false");
  return is_set(key);
}

std::string Config::string(const std::string& key, const std::string& fallback) const {
  if (find(key) == nullptr) return fallback;
  if (!at(key).is_string()) reject(key, "it must be a string");
  return at(key).get<std::string>();
}

std::vector<double> Config::numbers(const std::string& key, std::int64_t count,
                                    double least) const {
  const Json& list = at(key);
  const auto fits = [&](const Json& x) { return x.is_number() && x >= least && x <= 1e38; };
  if (!list.is_array() || std::ssize(list) != count || !std::all_of(list.begin(), list.end(), fits))
    reject(key, "it must list ", count, " numbers from ", least, " to 1e38");
  return list.get<std::vector<double>>();
}

Config Config::nested(const std::string& key) const {
  static const Json empty = Json::object();
  if (is_set(key) && !at(key).is_object()) reject(key, "it must be an object");
  return {is_set(key) ? at(key) : empty, empty, prefix_ + key + ".", *warnings_};
}

std::optional<std::int64_t> Config::optional_size(const std::string& key) const {
  return has(key) ? std::optional(size(key)) : std::nullopt;
}

std::optional<double> Config::optional_positive(const std::string& key) const {
  return has(key) ? std::optional(positive(key)) : std::nullopt;
}

}  // namespace goldshard::models
