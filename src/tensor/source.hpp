#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

#include "core/text.hpp"

namespace goldshard {

/// Named tensors that are read only when they are asked for.
struct TensorSource {
  /// What errors call it: a path, or "inputs".
  std::string name;
  std::map<std::string, Shape> shapes;
  std::function<Tensor(const std::string&)> read;

  [[nodiscard]] bool contains(const std::string& tensor) const { return shapes.contains(tensor); }
};

/// Throws the InputError for a `source` that `holds` other tensors than the one that was `wanted`.
[[noreturn]] inline void refuse_absent(const std::string& source, const std::string& wanted,
                                       const std::vector<std::string>& holds) {
  refuse(source, ": has no tensor ", excerpt(wanted), "; it holds ",
         holds.empty() ? "none" : listed(holds, excerpt, 5));
}

/// The keys of a map.
template <class Value>
[[nodiscard]] std::vector<std::string> names_in(const std::map<std::string, Value>& named) {
  std::vector<std::string> names;
  names.reserve(named.size());
  for (const auto& entry : named) names.push_back(entry.first);
  return names;
}

[[nodiscard]] inline TensorSource source_of(std::string name,
                                            const std::map<std::string, Tensor>& tensors) {
  TensorSource source{
      std::move(name), {}, [tensors](const std::string& key) { return tensors.at(key); }};
  for (const auto& [key, value] : tensors) source.shapes[key] = value.shape();
  return source;
}

}  // namespace goldshard
