#include "core/elementary.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include <goldshard/core/error.hpp>

#include "core/rounding.hpp"
#include "core/series.hpp"
#include "core/vectorized.hpp"

// Ziv's strategy: estimate in f64, and keep the result if everything within the margin rounds to
// the same bits. Redo the rest, about one input in 40,000, with twice the precision. That this is
// always enough is known only by trying every input, which scripts/check-elementary does.
namespace goldshard {
namespace {

constexpr double margin = 0x1p-40;  // Eight times the estimate's error bound.
constexpr int block_size = 256;

template <class T, bool fused = false>
void approximate(Elementary function, const float* x, T* y, int count) {
  switch (function) {
    case Elementary::exp:
      for (int i = 0; i < count; ++i) y[i] = series::exp<T, fused>(x[i]);
      return;
    case Elementary::log:
      for (int i = 0; i < count; ++i) y[i] = series::log<T, fused>(x[i]);
      return;
    case Elementary::tanh:
      for (int i = 0; i < count; ++i) y[i] = series::tanh<T, fused>(x[i]);
      return;
    case Elementary::erf:
      for (int i = 0; i < count; ++i) y[i] = series::erf<T, fused>(x[i]);
      return;
    case Elementary::sin:
      for (int i = 0; i < count; ++i) y[i] = series::sin<T, fused>(x[i]);
      return;
    case Elementary::cos:
      for (int i = 0; i < count; ++i) y[i] = series::cos<T, fused>(x[i]);
      return;
  }
}

void estimate(Elementary function, const float* x, double* y, int count) {
  if (has_fast_fma()) return vectorized([=] { approximate<double, true>(function, x, y, count); });
  approximate(function, x, y, count);
}

// A double that rounds to every narrower format as function(x) does.
double settle(Elementary function, float x) {
  // Here the result lies just inside x, closer than double-double can see, and x may be a tie.
  const bool hugs_x = function == Elementary::sin || function == Elementary::tanh;
  if (hugs_x && std::abs(x) < 0x1p-20F) return x * (1 - 0x1p-50);

  DoubleDouble y;
  approximate(function, &x, &y, 1);
  if (y.low == 0) return y.high;
  const std::uint64_t too_far = (y.low < 0) != (y.high < 0) ? 1 : 0;
  return std::bit_cast<double>((bits_of(y.high) - too_far) | 1U);  // As in round_to_odd.
}

// Zero if the estimate decides the result.
template <class To>
[[gnu::always_inline]] inline std::uint32_t is_open(double y) {
  return bits_of(round_to<To>(y * (1 - margin))) ^ bits_of(round_to<To>(y * (1 + margin)));
}

template <class To>
void evaluate_block(Elementary function, const float* x, To* y, int count) {
  std::array<double, block_size> estimates;
  estimate(function, x, estimates.data(), count);

  std::array<decltype(bits_of(To{})), block_size> results;  // Not `y` yet, which may be `x`.
  std::uint32_t any_open = 0;
  vectorized([&, count] {
    std::uint32_t open = 0;
    for (int i = 0, end = count; i < end; ++i) {
      results[i] = bits_of(round_to<To>(estimates[i] * (1 - margin)));
      open |= is_open<To>(estimates[i]);
    }
    any_open = open;
  });
  for (int i = 0; any_open != 0 && i < count; ++i) {
    if (is_open<To>(estimates[i]) != 0) results[i] = bits_of(round_to<To>(settle(function, x[i])));
  }
  std::memcpy(y, results.data(), count * sizeof(To));
}

template <class To>
void evaluate_as(Elementary function, const float* x, void* y, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += block_size) {
    const auto size = static_cast<int>(std::min<std::int64_t>(block_size, count - i));
    evaluate_block(function, x + i, static_cast<To*>(y) + i, size);
  }
}

}  // namespace

void evaluate(Elementary function, const float* x, void* y, DType dtype, std::int64_t count) {
  if (dtype == DType::f32) return evaluate_as<float>(function, x, y, count);
  if (dtype == DType::f16) return evaluate_as<Half>(function, x, y, count);
  if (dtype == DType::bf16) return evaluate_as<BFloat16>(function, x, y, count);
  throw Error("elementary functions are correctly rounded to f32, f16 and bf16 only");
}

double portable_log(double x) {
  return series::log<DoubleDouble>(x).high;
}

double portable_pow(double base, double exponent) {
  if (base == 1 || exponent == 0) return 1;
  if (base == 0) return exponent > 0 ? 0 : HUGE_VAL;
  const bool tiny = base < 0x1p-1000;
  const DoubleDouble logarithm = tiny
                                     ? series::log<DoubleDouble>(base * 0x1p100) - 100 * series::ln2
                                     : series::log<DoubleDouble>(base);

  const double rough = logarithm.high * exponent;
  if (std::isnan(rough)) return canonical(rough);
  if (std::abs(rough) > 800) return rough > 0 ? HUGE_VAL : 0;
  const auto [k, rest] = series::exponential(logarithm * exponent);
  return std::ldexp((rest + 1).high, static_cast<int>(k));
}

}  // namespace goldshard
