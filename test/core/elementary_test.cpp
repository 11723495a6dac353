#include "core/elementary.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <doctest/doctest.h>

#include "core/rounding.hpp"

namespace goldshard {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

template <class To>
std::vector<To> results_of(Elementary function, DType dtype, const std::vector<float>& x) {
  std::vector<To> y(x.size());
  evaluate(function, x.data(), y.data(), dtype, std::ssize(x));
  return y;
}

struct KnownValue {
  Elementary function;
  DType dtype;
  float x;
  double y;
};

// Many copies, so that both a vector loop and its scalar tail see the input.
void check_known(const std::vector<KnownValue>& cases) {
  for (const KnownValue& known : cases) {
    INFO("function ", known.function, " of ", known.x, " to ", to_string(known.dtype));
    visit_float(known.dtype, [&]<class To>(To) {
      const auto y = results_of<To>(known.function, known.dtype, std::vector(33, known.x));
      CHECK(bits_of(y.front()) == bits_of(round_to<To>(known.y)));
      CHECK(bits_of(y.back()) == bits_of(y.front()));
    });
  }
}

double libm_value(Elementary function, double x) {
  using Libm = double (*)(double);
  const std::array<Libm, 6> functions{::exp, ::log, ::tanh, ::erf, ::sin, ::cos};
  return functions.at(static_cast<std::size_t>(function))(x);
}

template <class To>
void check_against_libm(DType dtype, const std::vector<float>& x) {
  using enum Elementary;
  for (const Elementary function : {exp, log, tanh, erf, sin, cos}) {
    INFO("function ", function, " to ", to_string(dtype));
    const std::vector<To> y = results_of<To>(function, dtype, x);
    std::size_t right = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      // Where libm's value is too near a tie to tell, either neighbour passes.
      const double value = libm_value(function, x[i]);
      right += bits_of(y[i]) == bits_of(round_to<To>(value * (1 - 0x1p-48))) ||
               bits_of(y[i]) == bits_of(round_to<To>(value * (1 + 0x1p-48)));
    }
    CHECK(right == x.size());
  }
}

TEST_CASE("elementary functions give IEEE 754's special values, with one NaN") {
  using enum Elementary;
  const std::vector<float> x{0.0F, -0.0F, infinity, -infinity, std::bit_cast<float>(0xffc12345U)};
  const std::vector<std::pair<Elementary, std::vector<double>>> expected{
      {exp, {1, 1, infinity, 0, not_a_number}},
      {log, {-infinity, -infinity, infinity, not_a_number, not_a_number}},
      {tanh, {0, -0.0, 1, -1, not_a_number}},
      {erf, {0, -0.0, 1, -1, not_a_number}},
      {sin, {0, -0.0, not_a_number, not_a_number, not_a_number}},
      {cos, {1, 1, not_a_number, not_a_number, not_a_number}}};
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const auto& [function, y] : expected) {
      for (std::size_t i = 0; i < x.size(); ++i) check_known({{function, dtype, x[i], y[i]}});
    }
    check_known({{log, dtype, 1, 0}, {log, dtype, -1, not_a_number}});
  }
}

// The values in the next three cases are mpmath's, at 400 bits.
TEST_CASE("elementary functions round correctly next to a tie") {
  using enum Elementary;
  using enum DType;
  // The first of log, erf, sin and cos lie within 2^-54 of a tie, which no f64 value can settle.
  check_known({
      {exp, f32, -0x1.d2259ap+3F, 0x1.fa6636p-22},
      {exp, f32, -0x1.e1dbe2p-8F, 0x1.fc3fd2p-1},
      {exp, f32, -0x1p-25F, 1},
      {exp, f16, 0x1.0e6dcp-2F, 0x1.4d8p+0},
      {exp, bf16, 0x1.eb1af8p+1F, 0x1.74p+5},
      {log, f32, 0x1.b121a6p+76F, 0x1.a9a3f2p+5},
      {log, f32, 0x1.bacb4ap+25F, 0x1.1e0696p+4},
      {log, f32, 0x1.c09d7cp+27F, 0x1.346a58p+4},
      {log, f16, 0x1.ec00a8p-1F, -0x1.468p-5},
      {log, bf16, 0x1.628066p-3F, -0x1.cp+0},
      {tanh, f32, 0x1.86fbc4p-10F, 0x1.86fbb2p-10},
      {tanh, f32, 0x1.dc0accp-2F, 0x1.bc797cp-2},
      {tanh, f32, -0x1.5969ap+2F, -0x1.fffaap-1},
      {tanh, f16, 0x1.5bad4cp-3F, 0x1.588p-3},
      {tanh, bf16, 0x1.a2bd3ap-3F, 0x1.9cp-3},
      {erf, f32, 0x1.81d5acp-13F, 0x1.b35e28p-13},
      {erf, f32, -0x1.800afap-12F, -0x1.b15892p-12},
      {erf, f16, 0x1.81946ap-1F, 0x1.6d4p-1},
      {erf, bf16, 0x1.ef1446p-2F, 0x1.04p-1},
      {sin, f32, 0x1.33333p+13F, -0x1.63f4bap-2},
      {sin, f32, 0x1.95f654p+44F, -0x1.fcf42ep-1},
      {sin, f32, -0x1.e35bc6p+7F, -0x1.c5b4acp-3},
      {sin, f16, 0x1.b78b98p+1F, -0x1.274p-2},
      {sin, bf16, 0x1.a2206p+0F, 1},
      {cos, f32, 0x1.2b9622p+67F, 0x1.f0285ep-1},
      {cos, f32, 0x1.3170fp+63F, 0x1.fe2976p-1},
      {cos, f32, 0x1.20ffccp-7F, 0x1.fffae8p-1},
      {cos, f16, 0x1.c73572p-1F, 0x1.428p-1},
      {cos, bf16, 0x1.ad283ep+2F, 0x1.d4p-1},
  });
}

TEST_CASE("sin and cos reduce huge arguments, and those next to a multiple of pi/2") {
  using enum Elementary;
  check_known({{cos, DType::f32, 0x1.f37c8ap+95F, -0x1.bbdd52p-30},
               {sin, DType::f32, 0x1.fffffep+127F, -0x1.0b3366p-1},
               {cos, DType::f32, 0x1.fffffep+127F, 0x1.b4bf2cp-1},
               {sin, DType::f32, 0x1.921fb6p+1F, -0x1.777a5cp-24}});
}

TEST_CASE("portable_pow gives the nearest f64") {
  CHECK(portable_pow(0.9, 7) == 0x1.e9c6a99d1cdbfp-2);
  CHECK(portable_pow(0.999, 100) == 0x1.cf40ea930fdf5p-1);
  CHECK(portable_pow(0.999, 100000) == 0x1.940747bb85395p-145);
  CHECK(portable_pow(500000, -0.5) == 0x1.72ba43fff3717p-10);
  CHECK(portable_pow(10000, -0.96875) == 0x1.17a8e301c4436p-13);
  CHECK(portable_pow(0x1p-1074, 0.25) == 0x1.6a09e667f3bcdp-269);
  CHECK(portable_pow(1 + 0x1p-52, 0x1p60) == 0x1.41c7a8814be19p+369);
}

TEST_CASE("portable_pow is exact where it can be, and overflows and underflows") {
  CHECK(portable_pow(0.9, 1) == 0.9);
  CHECK(portable_pow(0.9, 0) == 1);
  CHECK(portable_pow(10000, 0.5) == 100);
  CHECK(portable_pow(2, -1074) == 0x1p-1074);
  CHECK(portable_pow(0, 3) == 0);
  CHECK(portable_pow(0.9, 1e308) == 0);
  CHECK(portable_pow(2, 1024) == infinity);
}

TEST_CASE("sin and tanh of a tiny tie round toward zero, not to even") {
  for (const Elementary function : {Elementary::sin, Elementary::tanh}) {
    check_known({{function, DType::bf16, 0x1.03p-100F, 0x1.02p-100},
                 {function, DType::bf16, -0x1.03p-19F, -0x1.02p-19},
                 {function, DType::f16, 0x1.8p-24F, 0x1p-24}});
  }
}

TEST_CASE("elementary functions agree with libm on all 16-bit inputs and on random f32") {
  std::vector<float> halves;
  std::vector<float> bfloats;
  std::vector<float> floats;
  std::mt19937 random(1);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    halves.push_back(widen(Half{static_cast<std::uint16_t>(bits)}));
    bfloats.push_back(widen(BFloat16{static_cast<std::uint16_t>(bits)}));
    floats.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(random())));
    floats.push_back(static_cast<float>(static_cast<std::int32_t>(random())) * 0x1p-24F);
  }
  check_against_libm<Half>(DType::f16, halves);
  check_against_libm<BFloat16>(DType::bf16, bfloats);
  check_against_libm<float>(DType::f32, floats);
}

TEST_CASE("evaluate works in place, even where it must look at an input again") {
  std::vector<float> x(300, 0x1.b121a6p+76F);
  evaluate(Elementary::log, x.data(), x.data(), DType::f32, std::ssize(x));
  CHECK(x == std::vector(300, 0x1.a9a3f2p+5F));
}

}  // namespace
}  // namespace goldshard
