#pragma once

#include <functional>
#include <string>
#include <vector>

#include <goldshard/core/shape.hpp>

#include "core/text.hpp"

// Tensors' names in reports, and those that a user may have got wrong.
namespace goldshard {

/// "a, b, c and 2 more". Names from a user's file must be shown by `excerpt`.
template <class T, class Show = std::identity>
[[nodiscard]] std::string listed(const std::vector<T>& items, Show show = {},
                                 std::size_t most = 3) {
  std::string out;
  for (std::size_t i = 0; i < items.size() && i < most; ++i)
    out += text(i == 0 ? "" : ", ", show(items[i]));
  return items.size() > most ? text(out, " and ", items.size() - most, " more") : out;
}

struct NamedShape {
  std::string name;
  Shape shape;
};

/// Throws an InputError about `source` if an `unread` tensor has the axes of a `missing` result, in
/// any order. It may be that result under another name, and would pass without being judged. A name
/// may come with several shapes. `advice` says how to find the right names.
void refuse_misnamed(const std::string& source, const std::vector<NamedShape>& unread,
                     const std::vector<NamedShape>& missing, const std::string& advice = "");

}  // namespace goldshard
