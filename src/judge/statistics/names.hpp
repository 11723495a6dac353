#pragma once

#include <string>
#include <vector>

#include <goldshard/core/shape.hpp>

#include "core/text.hpp"

// Tensors' names that a user may have got wrong.
namespace goldshard {

struct NamedShape {
  std::string name;
  Shape shape;
};

/// Throws an InputError about `source` if an `unread` tensor has as many elements as a `missing`
/// result. It may be that result under another name, and would pass without being judged. A name
/// may come with several shapes. `advice` says how to find the right names.
void refuse_misnamed(const std::string& source, const std::vector<NamedShape>& unread,
                     const std::vector<NamedShape>& missing, const std::string& advice = "");

}  // namespace goldshard
