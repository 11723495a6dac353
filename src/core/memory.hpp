#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace goldshard {

/// How far the freed blocks that are kept for reuse can raise the peak of the memory in use.
inline constexpr std::int64_t memory_cache_allowance = 32 << 20;

/// Uninitialized memory, aligned for any element.
[[nodiscard]] std::shared_ptr<std::byte> allocate_bytes(std::int64_t count);

}  // namespace goldshard
