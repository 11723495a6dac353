#pragma once

#include <set>
#include <string>
#include <string_view>

#include "model/config.hpp"

namespace goldshard {

struct KeyMeaning {
  /// The graph's name for it. Empty for a buffer, for a block that was cut off, and for a tensor
  /// that is plainly outside the language model, such as a classifier's head.
  std::string name;
  /// Whether it is inside a module of the user's own, as in "policy.model.norm.weight".
  bool is_nested = false;
};

/// What the keys of a checkpoint mean, whatever their prefix and wrappers.
class WeightKeys {
 public:
  explicit WeightKeys(const ModelConfig& config);

  [[nodiscard]] KeyMeaning meaning_of(std::string_view key) const;
  /// Whether it belongs to a block after the last one that is kept.
  [[nodiscard]] bool is_cut_off(std::string_view key) const { return is_beyond(read(key).name); }

 private:
  [[nodiscard]] KeyMeaning read(std::string_view key) const;
  [[nodiscard]] bool is_beyond(const std::string& name) const;

  const ModelConfig& config_;
  /// The module that holds all but the output layer, and its children.
  std::string base_;
  std::set<std::string, std::less<>> children_;
};

}  // namespace goldshard
