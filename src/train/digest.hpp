#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

/// A 64-bit hash of named global tensors, defined in docs/numerics.md. It is a sum over elements,
/// so it does not depend on how they are split or in which order they arrive.
class Digest {
 public:
  /// Each element must be added once: leave replicas out.
  void add(std::string_view name, const Tensor& value, const Slice& slice);
  void add(std::string_view name, const Tensor& whole) { add(name, whole, Slice(whole.shape())); }

  /// 16 hexadecimal digits.
  [[nodiscard]] std::string hex() const;

 private:
  std::uint64_t total_ = 0;
};

/// The hexadecimal digest of one tensor, and of bytes taken as a tensor of u8.
[[nodiscard]] std::string digest_of(const std::string& name, const Tensor& whole);
[[nodiscard]] std::string digest_of(const std::string& name, const std::string& bytes);

}  // namespace goldshard
