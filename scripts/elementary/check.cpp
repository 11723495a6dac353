// Checks one elementary function on every f32 input, for results in f32, f16 and bf16. Every f16
// and bf16 input is one of these. The verdicts share no code with the library: a result passes if
// libm's f64 value lies well inside its rounding interval, and otherwise must equal MPFR's.
#include <mpfr.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <vector>

#include "core/elementary.hpp"

namespace {

using goldshard::DType;
using goldshard::Elementary;

// Wider than the library's margin and error together, so MPFR sees whatever the library redoes.
constexpr double margin = 0x1p-38;
constexpr std::uint32_t block_size = 1 << 12;

struct Function {
  std::string_view name;
  Elementary ours;
  double (*libm)(double);
  int (*mpfr)(mpfr_ptr, mpfr_srcptr, mpfr_rnd_t);
  double parity;  // f(-x) / f(x), or 0 if that is no constant. It saves calls of libm only.
};

const std::array<Function, 6> functions{{{"exp", Elementary::exp, ::exp, mpfr_exp, 0},
                                         {"log", Elementary::log, ::log, mpfr_log, 0},
                                         {"tanh", Elementary::tanh, ::tanh, mpfr_tanh, -1},
                                         {"erf", Elementary::erf, ::erf, mpfr_erf, -1},
                                         {"sin", Elementary::sin, ::sin, mpfr_sin, -1},
                                         {"cos", Elementary::cos, ::cos, mpfr_cos, 1}}};

// The tally for one result format, which is stored as `Bits` and has `Digits` significant bits.
template <class Bits, int Digits>
class Judge {
 public:
  Judge(const Function& function, DType dtype, const char* label)
      : function_(function), dtype_(dtype), label_(label) {
    for (std::uint32_t bits = 0; sizeof(Bits) == 2 && bits < infinity; ++bits) {
      midpoints_.push_back((magnitude(bits) + magnitude(bits + 1)) / 2);
    }
    midpoints_.push_back(INFINITY);
  }

  void check(const std::vector<float>& x, const std::vector<double>& libm) {
    goldshard::evaluate(function_.ours, x.data(), results_.data(), dtype_, block_size);
    for (std::uint32_t i = 0; i < block_size; ++i) {
      if (surely_rounds_to(libm[i], results_[i])) continue;
      ++asked_;
      if (!equals_mpfr(x[i], results_[i]) && ++wrong_ <= 10) {
        std::printf("%s(%a) to %s: wrong result %#x\n", name(), x[i], label_, results_[i]);
      }
    }
    inputs_ += block_size;
  }

  [[nodiscard]] bool report() const {
    std::printf("%-4s to %-4s: %lld inputs, %lld judged by MPFR, %lld wrong\n", name(), label_,
                inputs_, asked_, wrong_);
    return wrong_ == 0;
  }

 private:
  static constexpr std::uint32_t sign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr std::uint32_t hidden_bit = 1U << (Digits - 1);
  static constexpr std::uint32_t infinity = sign - hidden_bit;
  static constexpr std::uint32_t quiet_nan = infinity + hidden_bit / 2;
  static constexpr int bias = infinity / hidden_bit / 2;

  [[nodiscard]] const char* name() const { return function_.name.data(); }

  // Infinity counts as the next power of two, which puts the threshold of overflow in its place.
  static double magnitude(std::uint32_t bits) {
    const int exponent = static_cast<int>(bits / hidden_bit);
    if (exponent == 0) return std::ldexp(bits, 2 - bias - Digits);
    return std::ldexp(hidden_bit + bits % hidden_bit, exponent + 1 - bias - Digits);
  }

  [[nodiscard]] bool surely_rounds_to(double y, Bits result) const {
    if (std::isnan(y)) return result == quiet_nan;
    const std::uint32_t size = result & ~sign;
    if (size > infinity || std::signbit(y) != (result >= sign)) return false;
    const double least = std::abs(y) * (1 - margin);
    const double most = std::abs(y) * (1 + margin);
    if constexpr (sizeof(Bits) == 4) {
      const auto value = std::bit_cast<float>(size);
      return static_cast<float>(least) == value && static_cast<float>(most) == value;
    }
    return midpoints_[size] <= least && most <= midpoints_[size + 1];
  }

  [[nodiscard]] bool equals_mpfr(float x, Bits result) const {
    MPFR_DECL_INIT(input, 24);
    MPFR_DECL_INIT(output, Digits);
    mpfr_set_emin(mpfr_get_emin_min());
    mpfr_set_emax(mpfr_get_emax_max());
    mpfr_set_flt(input, x, MPFR_RNDN);
    const int direction = function_.mpfr(output, input, MPFR_RNDN);
    mpfr_set_emin(3 - bias - Digits);
    mpfr_set_emax(bias + 1);
    mpfr_subnormalize(output, mpfr_check_range(output, direction, MPFR_RNDN), MPFR_RNDN);

    const double expected = mpfr_get_d(output, MPFR_RNDN);
    if (std::isnan(expected)) return result == quiet_nan;
    const std::uint32_t size = result & ~sign;
    return std::signbit(expected) == (result >= sign) &&
           (std::isinf(expected) ? size == infinity : magnitude(size) == std::abs(expected));
  }

  const Function& function_;
  DType dtype_;
  const char* label_;
  std::vector<double> midpoints_{0};  // 16-bit formats: `bits` owns entries `bits` to `bits + 1`.
  std::vector<Bits> results_ = std::vector<Bits>(block_size);
  long long inputs_ = 0;
  long long asked_ = 0;
  long long wrong_ = 0;
};

bool check(const Function& function) {
  Judge<std::uint32_t, 24> f32(function, DType::f32, "f32");
  Judge<std::uint16_t, 11> f16(function, DType::f16, "f16");
  Judge<std::uint16_t, 8> bf16(function, DType::bf16, "bf16");
  std::vector<float> x(block_size);
  std::vector<double> libm(block_size);
  constexpr std::uint32_t half = block_size / 2;
  for (std::uint32_t first = 0; first < 1U << 31; first += half) {
    for (std::uint32_t i = 0; i < half; ++i) {
      x[i] = std::bit_cast<float>(first + i);
      x[half + i] = -x[i];
      libm[i] = function.libm(x[i]);
      libm[half + i] = function.parity != 0 ? function.parity * libm[i] : function.libm(-x[i]);
    }
    f32.check(x, libm);
    f16.check(x, libm);
    bf16.check(x, libm);
  }
  const std::array passed{f32.report(), f16.report(), bf16.report()};
  return passed[0] && passed[1] && passed[2];
}

}  // namespace

int main(int argc, char** argv) {
  for (const Function& function : functions) {
    if (argc == 2 && function.name == argv[1]) return check(function) ? 0 : 1;
  }
  std::fputs("usage: check exp|log|tanh|erf|sin|cos\n", stderr);
  return 2;
}
