#include "tensor/convert.hpp"

#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "core/vectorized.hpp"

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

// These convert as many of the first elements as the processor has instructions for, and return
// how many that is. Every x86 with AVX2 has those for f16, but no compiler finds them.
template <class From, class To>
std::int64_t convert_natively(const From* /*from*/, To* /*to*/, std::int64_t /*count*/) {
  return 0;
}

#if defined(__x86_64__)
template <class From, class To>
[[gnu::target("avx2,f16c")]] void convert_eights(const From* from, To* to, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += 8) {
    if constexpr (std::is_same_v<From, Half>) {
      _mm256_storeu_ps(
          to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    } else {
      const __m256 x = _mm256_loadu_ps(from + i);
      const __m256 one_nan =
          _mm256_blendv_ps(_mm256_set1_ps(canonical(NAN)), x, _mm256_cmp_ps(x, x, _CMP_EQ_OQ));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm256_cvtps_ph(one_nan, _MM_FROUND_TO_NEAREST_INT));
    }
  }
}

template <class From, class To>
requires std::is_same_v<std::pair<From, To>, std::pair<Half, float>> ||
    std::is_same_v<std::pair<From, To>, std::pair<float, Half>>
        std::int64_t convert_natively(const From* from, To* to, std::int64_t count) {
  if (!__builtin_cpu_supports("avx2")) return 0;
  convert_eights(from, to, count / 8 * 8);
  return count / 8 * 8;
}
#endif

}  // namespace

template <class T>
void load(const void* stored, DType dtype, T* values, std::int64_t count) {
  const auto run = [=]<class Stored>(Stored) {
    const auto* from = static_cast<const Stored*>(stored);
    if constexpr (std::is_floating_point_v<T>) {
      for_each_index({convert_natively(from, values, count), count},
                     [=](std::int64_t i) { values[i] = static_cast<T>(widen(from[i])); });
    } else {
      for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(+from[i]);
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
      for_each_index({convert_natively(values, to, count), count},
                     [=](std::int64_t i) { to[i] = round_to<Stored>(values[i]); });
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
