#pragma once

#include <cstdint>

#include <goldshard/tensor/tensor.hpp>

// Other programs' arrays, as DLPack describes them.
namespace goldshard {

struct DlpackType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  friend bool operator==(const DlpackType&, const DlpackType&) = default;
};

/// Throws InputError on a type that is no dtype.
[[nodiscard]] DType from_dlpack(DlpackType type);
[[nodiscard]] DlpackType to_dlpack(DType dtype);

/// A copy of memory that its owner may go on to change. The strides count elements.
[[nodiscard]] Tensor copy_strided(const void* first, DType dtype, Shape shape, Shape strides);

}  // namespace goldshard
