#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace goldshard {

/// Bytes that nobody changes any more, so that tensors and threads can share them without a copy.
struct Buffer {
  std::shared_ptr<const std::byte> data;
  std::int64_t size = 0;
};

}  // namespace goldshard
