#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <type_traits>

namespace goldshard {

/// An element type. The numbers are stable: new types are added at the end.
enum class DType : std::uint8_t {
  f32,
  f16,
  bf16,
  f64,
  boolean,
  i8,
  u8,
  i16,
  u16,
  i32,
  u32,
  i64,
  u64,
  /// OCP's 8-bit floats. e4m3 has no infinity, and overflows to NaN.
  f8e4m3,
  f8e5m2,
  /// Codes of block formats: a scale, and two 4-bit floats in a byte. They are neither floats nor
  /// integers here: they can be moved and compared, and only `decode_codes` gives their values.
  f8e8m0,
  f4e2m1x2
};

/// Bytes in one element.
[[nodiscard]] std::int64_t size_of(DType dtype);
[[nodiscard]] bool is_float(DType dtype);
/// Signed or unsigned, but not `boolean`.
[[nodiscard]] bool is_integer(DType dtype);

/// "f32", "bf16", "bool" and so on.
[[nodiscard]] std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);
/// The inverse of `to_string`. Throws InputError on any other name.
[[nodiscard]] DType parse_dtype(std::string_view name);

/// The dtype of a C++ arithmetic type.
template <class T>
[[nodiscard]] constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
  constexpr bool has_sign = std::is_signed_v<T>;
  if (std::is_same_v<T, bool>) return DType::boolean;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::f32 : DType::f64;
  if (sizeof(T) == 1) return has_sign ? DType::i8 : DType::u8;
  if (sizeof(T) == 2) return has_sign ? DType::i16 : DType::u16;
  if (sizeof(T) == 4) return has_sign ? DType::i32 : DType::u32;
  return has_sign ? DType::i64 : DType::u64;
}

}  // namespace goldshard
