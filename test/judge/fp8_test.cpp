#include <cmath>

#include "judge/verdicts.hpp"

namespace goldshard::test {
namespace {

constexpr DType e4m3 = DType::f8e4m3;
constexpr DType e5m2 = DType::f8e5m2;

// From the definition. One code past the last finite one, this gives where overflow would land.
double value_of_code(int code, DType dtype) {
  const int steps = dtype == e4m3 ? 8 : 4;
  const double least = dtype == e4m3 ? 0x1p-9 : 0x1p-16;
  return code < steps ? code * least : std::ldexp((steps + code % steps) * least, code / steps - 1);
}

TEST_CASE("fp8 has the values of its definition, and rounds each tie to the even code") {
  for (const DType dtype : {e4m3, e5m2}) {
    const int last = dtype == e4m3 ? 0x7e : 0x7b;
    for (int code = 0; code <= last; ++code) {
      INFO(to_string(dtype), " code ", code);
      const double value = value_of_code(code, dtype);
      CHECK(same_bits(in_f32(from_codes({2}, {1.0 * code, 128.0 + code}, dtype)),
                      Tensor({2}, {value, -value})));
      const double tie = (value + value_of_code(code + 1, dtype)) / 2;
      const Tensor near({4}, {-value, tie * (1 - 0x1p-50), tie, tie * (1 + 0x1p-50)}, DType::f64);
      CHECK(same_bits(
          cast(near, dtype),
          from_codes({4}, {128.0 + code, 1.0 * code, 1.0 * code + code % 2, code + 1.0}, dtype)));
    }
  }
}

TEST_CASE("overflow gives NaN or inf as the format has it, unless the cast saturates") {
  const Tensor x({4}, {-1e6, HUGE_VAL, -HUGE_VAL, -std::nan("")});
  CHECK(same_bits(cast(x, e4m3), from_codes({4}, {0x7f, 0x7f, 0x7f, 0x7f}, e4m3)));
  CHECK(same_bits(cast(x, e5m2), from_codes({4}, {0xfc, 0x7c, 0xfc, 0x7e}, e5m2)));
  CHECK(same_bits(saturating_cast(x, e4m3), from_codes({4}, {0xfe, 0x7e, 0xfe, 0x7f}, e4m3)));
  CHECK(same_bits(saturating_cast(x, e5m2), from_codes({4}, {0xfb, 0x7b, 0xfb, 0x7e}, e5m2)));
  CHECK(saturating_cast(full({}, 70000, DType::i32), DType::f16).item() == 65504);
  CHECK_REFUSES(saturating_cast(x, DType::i8), "only a float");
}

TEST_CASE("e4m3's top binade holds numbers, for same_bits, printing and max") {
  CHECK(ulp_distance(256, 448, e4m3) == 6);
  CHECK(ulp_distance(448, 500, e4m3) == UINT64_MAX);
  const Tensor x({2}, {-448, -1.5}, e4m3);
  CHECK(to_string(x) == "f8e4m3[2] {-448, -1.5}");
  CHECK(max(x, 0).item() == -1.5);
  CHECK(min(x, 0).item() == -448);
}

TEST_CASE("sums of fp8 are exact and rounded once") {
  // In order, 16 + 1 is a tie and falls back to 16 each time.
  const Tensor rows({4, 2}, {16, 448, 1, 448, 1, -448, 0x1p-9, -416}, e4m3);
  const auto reduced = [&](const char* how) {
    return evaluate_op("all_reduce", {{"x", rows}}, {{"reduce", how}}).at("out");
  };
  CHECK(same_bits(reduced("sum"), Tensor({2}, {18, 32}, e4m3)));
  CHECK(same_bits(reduced("avg"), Tensor({2}, {4.5, 8}, e4m3)));
  CHECK(same_bits(reduced("min"), Tensor({2}, {0x1p-9, -448}, e4m3)));
  CHECK(same_bits(reduced("max"), Tensor({2}, {16, 448}, e4m3)));
  CHECK(same_bits(matmul(ones({1, 4}, e4m3), rows), Tensor({1, 2}, {18, 32}, e4m3)));
  // Both ends of this sum's estimate overflow, to the same NaN.
  CHECK(Sum::over(Tensor({3}, {0x1p100, 3, -0x1p100}), {0}).round(e4m3).item() == 3);
}

TEST_CASE("collectives move every dtype of one byte") {
  for (const DType dtype : {e4m3, e5m2, DType::f8e8m0, DType::f4e2m1x2}) {
    CAPTURE(to_string(dtype));
    const Tensor x = from_codes({2, 2}, {1, 2, 0x81, 0x70}, dtype);
    CHECK(same_bits(evaluate_op("all_gather", {{"x", x}}).at("out"), x));
    CHECK(judge("all_to_all", {{"x", x}}, {{"out", transpose(x)}}));
    CHECK_FALSE(judge("all_to_all", {{"x", x}}, {{"out", x}}));
  }
}

TEST_CASE("what has no meaning in these dtypes is refused") {
  const Tensor x = ones({2, 64}, e4m3);
  CHECK_REFUSES(exp(x), "f8e4m3");
  CHECK_REFUSES(quantize(x), "f8e4m3");
  CHECK_REFUSES(evaluate_op("softmax", {{"x", x}}), "f8e4m3");
  CHECK_REFUSES(evaluate_op("sum", {{"x", in_f32(x)}}, {{"out_dtype", e4m3}}), "f8e4m3");
  for (const DType dtype : {DType::f8e8m0, DType::f4e2m1x2}) {
    const Tensor codes = bytes_as(dtype, x);
    CHECK_REFUSES(in_f32(codes), "no casts");
    CHECK_REFUSES(cast(x, dtype), "no casts");
    CHECK_REFUSES(codes + codes, "no arithmetic");
    CHECK_REFUSES(evaluate_op("all_reduce", {{"x", codes}}), "no arithmetic");
  }
}

TEST_CASE("a cast to fp8 passes with the nearest value only, and its faults are named") {
  const Tensor x = 200 * normal({1024}, {});
  const auto cause = [&](const Tensor& out, bool saturate = true) {
    return cause_of(judge("cast", {{"x", x}}, {{"out", cast(out, e4m3)}},
                          {{"out_dtype", e4m3}, {"saturate", saturate}}));
  };
  const auto clamped = [&](double most) { return maximum(minimum(x, most), -most); };
  CHECK(cause(clamped(448)) == "pass");
  CHECK(cause(x, false) == "pass");
  CHECK(cause(x) == "missing-saturation");
  CHECK(cause(clamped(448), false) == "early-saturation");
  CHECK(cause(clamped(240)) == "early-saturation");
  CHECK(cause(select(less(abs(x), 256), x, 448 * (x / abs(x)))) == "early-saturation");
  const Tensor bits = bytes_as(DType::u32, clamped(448));
  CHECK(cause(bytes_as(DType::f32, bits / 0x1p20 * 0x1p20)) == "truncation");
  CHECK(cause(zeros(x.shape())) == "zeroed");

  const Tensor codes = bytes_as(DType::u8, cast(clamped(448), e4m3));
  CHECK(cause(bytes_as(e4m3, select(equal(arange(1024), 7), codes - 1, codes))) == "unknown");
}

TEST_CASE("any op's result may come in fp8 if that is allowed, and is granted that one rounding") {
  const NamedTensors inputs{{"x", normal({32, 256}, {})}};
  const Tensor right = evaluate_op("silu", inputs).at("out");
  const OpOptions narrow{{"allow", "narrow-result"}};
  for (const DType dtype : {e4m3, e5m2}) {
    CHECK(judge("silu", inputs, {{"out", cast(right * (1 + 0x1p-23), dtype)}}, narrow));
    CHECK_FALSE(judge("silu", inputs, {{"out", cast(right * 1.05, dtype)}}, narrow));
    const Tensor huge = full({1}, 1e6);
    CHECK(judge("silu", {{"x", huge}}, {{"out", cast(huge, dtype)}}, narrow));
    CHECK(judge("silu", {{"x", huge}}, {{"out", saturating_cast(huge, dtype)}}, narrow));
    CHECK_FALSE(judge("silu", {{"x", huge}}, {{"out", full({1}, 384, dtype)}}, narrow));
    CHECK_FALSE(judge("cast", {{"x", huge}}, {{"out", saturating_cast(huge, dtype)}},
                      {{"out_dtype", dtype}}));
  }
}

}  // namespace
}  // namespace goldshard::test
