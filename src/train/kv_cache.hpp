#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {

/// The keys and values of earlier positions, for the heads that one rank owns.
class KvCache {
 public:
  /// Appends `fresh` [B, T, heads, D] to what is stored under `name`, and returns all of it.
  [[nodiscard]] Variable extend(const std::string& name, const Variable& fresh) {
    const auto [entry, is_first] = stored_.try_emplace(name, fresh.value());
    if (!is_first) entry->second = concatenate({entry->second, fresh.value()}, 1);
    return constant(entry->second);
  }

 private:
  std::map<std::string, Tensor> stored_;
};

}  // namespace goldshard
