#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

#include "tensor/convert.hpp"

namespace goldshard {

/// Kernels work on chunks of this many elements, which fit in the first-level cache.
inline constexpr std::int64_t chunk_size = 1024;

template <class T>
using Chunk = std::array<T, chunk_size>;

template <class Visit>
void for_each_chunk(Range range, Visit visit) {
  for (std::int64_t begin = range.begin; begin < range.end; begin += chunk_size) {
    visit(Range{begin, std::min(begin + chunk_size, range.end)});
  }
}

/// Reads any view in row-major order, so that kernels only ever see plain arrays.
class Reader {
 public:
  explicit Reader(Tensor x);

  /// Copies the stored bytes of a range of elements.
  void copy(Range range, void* out) const;

  /// The stored bytes of at most one chunk: in place if they have no gaps, or else in `scratch`.
  [[nodiscard]] const void* raw(Range range, void* scratch) const;

  /// At most one chunk as `T`s: in place if they are stored so, or else in `scratch`. Booleans
  /// are read as `std::uint8_t`.
  template <class T>
  [[nodiscard]] const T* read(Range range, Chunk<T>& scratch) const {
    if constexpr (sizeof(T) > 1) {
      if (dtype_ != dtype_of<T>()) {
        Chunk<std::uint64_t> stored;
        load(raw(range, stored.data()), dtype_, scratch.data(), range.size());
        return scratch.data();
      }
    }
    return static_cast<const T*>(raw(range, scratch.data()));
  }

 private:
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };

  template <class Element>
  void copy_elements(Range range, Element* out) const;

  Tensor x_;
  DType dtype_;
  std::int64_t element_size_;
  const std::byte* data_;
  std::vector<Axis>
      axes_;  // Innermost first, and merged where possible. None if there are no gaps.
};

}  // namespace goldshard
