#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <goldshard/comm/backend.hpp>

namespace goldshard {

/// A buffer that is being filled: write to `data`, then hand out `buffer`.
struct HostBuffer {
  explicit HostBuffer(std::int64_t size)
      : data(new std::byte[size]), buffer{{data, std::default_delete<const std::byte[]>()}, size} {}

  std::byte* data;
  Buffer buffer;
};

/// The bytes that a rank gets from a vendor's reduction of `input_bytes`.
[[nodiscard]] inline std::int64_t result_bytes(const VendorCall& call, std::int64_t input_bytes) {
  const bool scatters = call.kind == VendorCall::Kind::reduce_scatter;
  return scatters ? input_bytes / std::ssize(call.members) : input_bytes;
}

}  // namespace goldshard
