#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "core/text.hpp"
#include "io/json.hpp"

namespace goldshard {

inline constexpr std::int64_t max_config_size = std::int64_t{1} << 28;

/// Typed access to one object of a config. A null counts as absent, and so takes the fallback; a
/// key without a fallback is required.
class ConfigFields {
 public:
  /// `prefix` starts every message: "config.json: " or "config.json: rope_scaling.".
  ConfigFields(const Json& object, std::string prefix)
      : object_(&object), prefix_(std::move(prefix)) {}

  [[nodiscard]] bool contains(const std::string& key) const { return object_->contains(key); }
  [[nodiscard]] bool has(const std::string& key) const {
    return contains(key) && !at(key).is_null();
  }

  /// Whether Python would take the value as true: not false, 0, or an empty list or object.
  [[nodiscard]] bool is_set(const std::string& key) const {
    return has(key) && !at(key).empty() && at(key) != false && at(key) != 0;
  }

  [[nodiscard]] const Json& at(const std::string& key) const {
    if (!contains(key)) refuse(prefix_, key, " is missing");
    return (*object_)[key];
  }

  /// "<key> is <value>; <reason>".
  template <class... Pieces>
  [[nodiscard]] std::string remark(const std::string& key, const Pieces&... reason) const {
    return text(prefix_, key, " is ", contains(key) ? json_excerpt(at(key)) : "not given", "; ",
                reason...);
  }

  template <class... Pieces>
  [[noreturn]] void reject(const std::string& key, const Pieces&... reason) const {
    throw InputError(remark(key, reason...));
  }

  [[nodiscard]] std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback,
                                  std::int64_t limit = max_config_size) const {
    const std::int64_t value = !has(key) && fallback ? *fallback : as_integer(at(key)).value_or(0);
    if (value < 1 || value > limit) reject(key, "it must be a whole number from 1 to ", limit);
    return value;
  }

  /// A number that is not negative, and that an f32 can hold.
  [[nodiscard]] double number(const std::string& key, std::optional<double> fallback) const {
    if (!has(key) && fallback) return *fallback;
    const double value = at(key).is_number() ? at(key).get<double>() : -1;
    if (value < 0 || value > 1e38) reject(key, "it must be a number from 0 to 1e38");
    return value;
  }

  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback) const {
    const double value = number(key, fallback);
    if (value < 1e-38) reject(key, "it must be above 0");
    return value;
  }

  /// Here a null is false, as it is to Python.
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const {
    if (!has(key)) return fallback && !contains(key);
    if (!at(key).is_boolean() && at(key) != 0 && at(key) != 1) reject(key, "use true or false");
    return is_set(key);
  }

  [[nodiscard]] std::string string(const std::string& key, const std::string& fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_string()) reject(key, "it must be a string");
    return at(key).get<std::string>();
  }

  [[nodiscard]] ConfigFields nested(const std::string& key) const {
    if (!at(key).is_object()) reject(key, "it must be an object");
    return {at(key), prefix_ + key + "."};
  }

 private:
  const Json* object_;
  std::string prefix_;
};

}  // namespace goldshard
