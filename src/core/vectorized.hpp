#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <goldshard/core/shape.hpp>

// Loops that the compiler turns into vector instructions. A build for any x86-64 has each for
// AVX2 and AVX-512 too. Nothing is fused or reordered, so all give the same bits.
namespace goldshard {

#if defined(__x86_64__) && !defined(__AVX512F__)
#define GOLDSHARD_CHOOSES_VECTORS
template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten, gnu::noinline]] void with_avx2(const Loop& loop) {
  loop();
}
template <class Loop>
[[gnu::target("avx512f,fma"), gnu::flatten, gnu::noinline]] void with_avx512(const Loop& loop) {
  loop();
}
#endif

/// Whether `std::fma` is one instruction in a `vectorized` loop. Elsewhere it is very slow.
[[nodiscard]] inline bool has_fast_fma() {
#if defined(__FMA__) || defined(__aarch64__)
  return true;
#elif defined(GOLDSHARD_CHOOSES_VECTORS)
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

template <class Loop>
[[gnu::flatten, gnu::noinline]] void vectorized(const Loop& loop) {
#if defined(GOLDSHARD_CHOOSES_VECTORS)
  if (__builtin_cpu_supports("avx512f")) return with_avx512(loop);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(loop);
#endif
  loop();
}

/// Calls `step(i)` for each index. No step may read what another writes, and it should hold its
/// pointers by value.
template <class Step>
void for_each_index(Range range, const Step& step) {
  vectorized([&] {
    const Step own = step;
    const std::int64_t end = range.end;
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (std::int64_t i = range.begin; i < end; ++i) own(i);
  });
}

/// The sums and then the maxima of the `sums + maxima` numbers that `terms(i)` gives, for i below
/// `count`. None is below 0. Each is gathered in several lanes at once.
template <std::size_t sums, std::size_t maxima, class Terms>
[[nodiscard]] std::array<double, sums + maxima> totals_of(std::int64_t count, const Terms& terms) {
  constexpr std::int64_t lanes = 8;
  const auto join = [](std::size_t which, double a, double b) {
    return which < sums ? a + b : a < b ? b : a;
  };
  std::array<double, sums + maxima> totals{};
  vectorized([&] {
    const Terms own = terms;
    std::array<std::array<double, lanes>, sums + maxima> all{};
    const auto add = [&](std::int64_t first, std::int64_t lane) {
      const std::array<double, sums + maxima> more = own(first + lane);
#pragma GCC unroll 32
      for (std::size_t k = 0; k < more.size(); ++k) all[k][lane] = join(k, all[k][lane], more[k]);
    };
    std::int64_t first = 0;
    for (; first + lanes <= count; first += lanes) {
#pragma GCC unroll 1
      for (std::int64_t lane = 0; lane < lanes; ++lane) add(first, lane);
    }
    for (std::int64_t lane = 0; first + lane < count; ++lane) add(first, lane);
    for (std::size_t k = 0; k < totals.size(); ++k) {
      for (const double lane : all[k]) totals[k] = join(k, totals[k], lane);
    }
  });
  return totals;
}

}  // namespace goldshard
