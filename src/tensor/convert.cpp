#include "tensor/convert.hpp"

#include <type_traits>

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

#if defined(__x86_64__)
// Every x86 with AVX2 has instructions for f16, but compilers do not use them in a loop. This
// converts eight elements at a time, and returns how many it has done.
template <class From, class To>
[[gnu::target("avx2,f16c")]] std::int64_t convert_eights(const From* from, To* to,
                                                         std::int64_t count) {
  std::int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    if constexpr (std::is_same_v<From, Half>) {
      const __m256 x = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
      if constexpr (std::is_same_v<To, float>) {
        _mm256_storeu_ps(to + i, x);
      } else {
        _mm256_storeu_pd(to + i, _mm256_cvtps_pd(_mm256_castps256_ps128(x)));
        _mm256_storeu_pd(to + i + 4, _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)));
      }
    } else {
      const __m256 x = _mm256_loadu_ps(from + i);
      const __m256 one_nan =
          _mm256_blendv_ps(_mm256_set1_ps(canonical(NAN)), x, _mm256_cmp_ps(x, x, _CMP_EQ_OQ));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm256_cvtps_ph(one_nan, _MM_FROUND_TO_NEAREST_INT));
    }
  }
  return i;
}
#endif

template <class From, class To, class Convert>
void convert_floats(const From* from, To* to, std::int64_t count, Convert convert) {
  std::int64_t done = 0;
#if defined(__x86_64__)
  if constexpr (std::is_same_v<From, Half> ||
                (std::is_same_v<From, float> && std::is_same_v<To, Half>)) {
    if (__builtin_cpu_supports("avx2")) done = convert_eights(from, to, count);
  }
#endif
  if (done < count)
    for_each_index({done, count}, [=](std::int64_t i) { to[i] = convert(from[i]); });
}

}  // namespace

template <class T>
void load(const void* stored, DType dtype, T* values, std::int64_t count) {
  const auto run = [=]<class Stored>(Stored) {
    const auto* from = static_cast<const Stored*>(stored);
    if constexpr (std::is_floating_point_v<T>) {
      convert_floats(from, values, count, [](Stored x) { return static_cast<T>(widen(x)); });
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
      convert_floats(values, static_cast<Stored*>(stored), count,
                     [](T x) { return round_to<Stored>(x); });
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
