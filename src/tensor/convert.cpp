#include "tensor/convert.hpp"

#include "core/rounding.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

template <class Visit>
void visit_integer(DType dtype, Visit visit) {
  if (dtype == DType::i8) return visit(std::int8_t{});
  if (dtype == DType::i16) return visit(std::int16_t{});
  if (dtype == DType::u16) return visit(std::uint16_t{});
  if (dtype == DType::i32) return visit(std::int32_t{});
  if (dtype == DType::u32) return visit(std::uint32_t{});
  if (dtype == DType::i64) return visit(std::int64_t{});
  if (dtype == DType::u64) return visit(std::uint64_t{});
  return visit(std::uint8_t{});  // Any other of one byte.
}

}  // namespace

template <class T>
void load(const void* stored, DType dtype, T* values, std::int64_t count) {
  const auto run = [=]<class Stored>(Stored) {
    const auto* from = static_cast<const Stored*>(stored);
    for (std::int64_t i = 0; i < count; ++i) {
      if constexpr (std::is_floating_point_v<T>) {
        values[i] = static_cast<T>(widen(from[i]));
      } else {
        values[i] = static_cast<T>(+from[i]);
      }
    }
  };
  if constexpr (std::is_floating_point_v<T>) {
    visit_float(dtype, run);
  } else {
    visit_integer(dtype, run);
  }
}

template <class T>
void store(const T* values, void* stored, DType dtype, std::int64_t count) {
  if constexpr (std::is_floating_point_v<T>) {
    visit_float(dtype, [=]<class Stored>(Stored) {
      auto* to = static_cast<Stored*>(stored);
      for (std::int64_t i = 0; i < count; ++i) to[i] = round_to<Stored>(values[i]);
    });
  } else if (is_opaque(dtype)) {
    refuse(dtype, " holds codes of a block format, which have no arithmetic; decode them first");
  } else if (dtype == DType::boolean) {
    auto* to = static_cast<bool*>(stored);
    for (std::int64_t i = 0; i < count; ++i) to[i] = values[i] != 0;
  } else {
    visit_integer(dtype, [=]<class Stored>(Stored) {
      auto* to = static_cast<Stored*>(stored);
      for (std::int64_t i = 0; i < count; ++i) to[i] = static_cast<Stored>(values[i]);
    });
  }
}

template void load(const void*, DType, float*, std::int64_t);
template void load(const void*, DType, double*, std::int64_t);
template void load(const void*, DType, std::int64_t*, std::int64_t);
template void load(const void*, DType, std::uint64_t*, std::int64_t);
template void store(const float*, void*, DType, std::int64_t);
template void store(const double*, void*, DType, std::int64_t);
template void store(const std::int64_t*, void*, DType, std::int64_t);
template void store(const std::uint64_t*, void*, DType, std::int64_t);

}  // namespace goldshard
