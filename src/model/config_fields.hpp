#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/text.hpp"
#include "io/json.hpp"

namespace goldshard::models {

inline constexpr std::int64_t max_config_size = std::int64_t{1} << 28;
inline constexpr std::int64_t max_layers = 1 << 12;

/// Typed access to one object of a config.json. A key that is absent or null takes the
/// architecture's default, or else the `fallback`; with neither it is required. A bad value gets an
/// InputError that names its key.
class Config {
 public:
  /// `prefix` starts every message: "config.json: " or "config.json: rope_scaling.".
  Config(const Json& given, const Json& defaults, std::string prefix,
         std::vector<std::string>& warnings)
      : given_(&given), defaults_(&defaults), prefix_(std::move(prefix)), warnings_(&warnings) {}

  [[nodiscard]] bool is_given(const std::string& key) const { return given_->contains(key); }
  /// Here a null hides the default, as it does for a window, a cap or a padding id.
  [[nodiscard]] bool has(const std::string& key) const;
  /// Whether Python would take the value as true: not false, 0, or an empty list or object.
  [[nodiscard]] bool is_set(const std::string& key) const;
  [[nodiscard]] const Json& at(const std::string& key) const;

  [[nodiscard]] std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {},
                                  std::int64_t limit = max_config_size) const;
  /// The same, but from 0.
  [[nodiscard]] std::int64_t count(const std::string& key) const;
  /// A number that is not negative, and that an f32 can hold.
  [[nodiscard]] double number(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;
  /// Here a null is false, as it is to Python.
  [[nodiscard]] bool flag(const std::string& key, bool fallback = false) const;
  [[nodiscard]] std::string string(const std::string& key, const std::string& fallback = "") const;
  /// A list of so many numbers, each at least `least`.
  [[nodiscard]] std::vector<double> numbers(const std::string& key, std::int64_t count,
                                            double least = 0) const;
  /// Empty unless the key `is_set`.
  [[nodiscard]] Config nested(const std::string& key) const;

  // For what a null switches off.
  [[nodiscard]] std::optional<std::int64_t> optional_size(const std::string& key) const;
  [[nodiscard]] std::optional<double> optional_positive(const std::string& key) const;

  // These say "<key> is <value>; <reason>".
  template <class... Words>
  [[noreturn]] void reject(const std::string& key, const Words&... reason) const {
    throw InputError(remark(key, text(reason...)));
  }
  void warn(const std::string& key, const std::string& reason) const {
    warnings_->push_back(remark(key, reason));
  }
  /// `rule` completes "it must".
  template <class... Words>
  void warn_unloadable(const std::string& key, const Words&... rule) const {
    warn(key, text("transformers 5 cannot load this config, or a model saved with it, because it ",
                   "must ", rule...));
  }

 private:
  [[nodiscard]] std::string remark(const std::string& key, const std::string& reason) const;
  /// Null if neither the config nor the defaults have a value.
  [[nodiscard]] const Json* find(const std::string& key) const;

  const Json* given_;
  const Json* defaults_;
  std::string prefix_;
  std::vector<std::string>* warnings_;
};

}  // namespace goldshard::models
