#include "nn/tensor_core.hpp"

#include <algorithm>
#include <cmath>

#include "core/rounding.hpp"
#include "core/text.hpp"

namespace goldshard {

const std::vector<TensorCore>& tensor_cores() {
  using enum Hardware;
  using enum DType;
  constexpr const char* short_sums = "verified only with K = 4; longer sums are unverified";
  constexpr const char* from_zero =
      "verified only with K = 32 and c = 0; other sums are unverified";
  constexpr const char* widened =
      "unverified: it follows measurements that seem to come from mma.sync, which widens fp8 to "
      "f16";
  // clang-format off
  static const std::vector<TensorCore> table{
      // gpus        operands          result block aligned result least
      {{v100},       {f16},            f32,   4,    23,     23,    -132},
      {{v100},       {f16},            f16,   4,    23,     10,    -19},
      {{a100, ada},  {f16, bf16},      f32,   8,    24,     23,    -132},
      {{a100, ada},  {f16},            f16,   8,    24,     10,    -20},
      {{a100, ada},  {f32},            f32,   4,    24,     23,    -132},
      {{ada},        {f8e4m3, f8e5m2}, f32,   16,   13,     13,    -132},
      {{ada},        {f8e4m3, f8e5m2}, f16,   16,   13,     10,    -132},
      {{h100, b200}, {f16, bf16},      f32,   16,   25,     23,    -133},
      {{h100, b200}, {f16},            f16,   16,   25,     10,    -21},
      {{h100, b200}, {f32},            f32,   8,    25,     23,    -133, short_sums},
      {{h100},       {f8e4m3, f8e5m2}, f32,   32,   13,     13,    -133, from_zero},
      {{b200},       {f8e4m3, f8e5m2}, f32,   16,   25,     23,    -133, widened, true},
      {{h100, b200}, {f8e4m3, f8e5m2}, f16,   16,   25,     10,    -21,  widened, true},
  };
  // clang-format on
  return table;
}

const TensorCore& tensor_core(Hardware gpu, DType operands, DType result) {
  std::string measured;
  for (const TensorCore& core : tensor_cores()) {
    if (std::count(core.gpus.begin(), core.gpus.end(), gpu) == 0) continue;
    for (const DType dtype : core.operands) {
      if (dtype == operands && core.result == result) return core;
      measured += text(measured.empty() ? "" : ", ", dtype, " to ", core.result);
    }
  }
  refuse("no measurement shows how ", to_string(gpu), " multiplies ", operands, " to ", result,
         "; there are models for ", measured);
}

// f64 holds every value on the way exactly, and passes infinities and NaNs on as the hardware does.
double tensor_core_dot(const TensorCore& core, DType operands, std::span<const double> a,
                       std::span<const double> b, double c) {
  const auto exponent = [](double x, DType dtype) {
    return std::clamp(std::ilogb(x), least_normal_exponent(dtype), 128);
  };
  const auto cut = [](double x, int place) {
    return std::ldexp(std::trunc(std::ldexp(x, -place)), place);
  };
  for (std::size_t first = 0; first < a.size(); first += core.block) {
    const std::size_t end = std::min<std::size_t>(first + core.block, a.size());
    // A product is not normalized: its exponent is the sum of its operands'.
    int top = std::max(core.least_exponent, c == 0 ? -999 : exponent(c, core.result));
    for (std::size_t k = first; k < end; ++k) {
      if (a[k] * b[k] != 0)
        top = std::max(top, exponent(a[k], operands) + exponent(b[k], operands));
    }
    double sum = 0.0 + cut(c, top - core.aligned_bits);
    for (std::size_t k = first; k < end; ++k) sum += cut(a[k] * b[k], top - core.aligned_bits);
    c = core.result == DType::f16
            ? widen(round_to<Half>(sum))
            : round_to<float>(cut(sum, exponent(sum, DType::f32) - core.result_bits));
  }
  return c;
}

}  // namespace goldshard
