#pragma once

#include <cstdint>
#include <memory>

#include "tensor/strided.hpp"

namespace goldshard {

/// Working memory that, unlike a vector's, is aligned and not cleared first.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::int64_t count) : bytes_(allocate_bytes(count * std::int64_t{sizeof(T)})) {}

  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(bytes_.get()); }

 private:
  std::shared_ptr<std::byte> bytes_;
};

}  // namespace goldshard
