#include <array>
#include <cmath>

#include "judge/verdicts.hpp"

namespace goldshard::test {
namespace {

using enum BlockFormat;
constexpr std::array with_blocks{mxfp8, mxfp4, nvfp4};

// Blocks of very different sizes, so that a wrong scale shows.
Tensor uneven(const Shape& shape) {
  return normal(shape, {.seed = 1}) * exp(normal({shape[0], 1}, {.seed = 2})) *
         exp(normal({shape[1]}, {.seed = 3}));
}

TEST_CASE("e2m1 rounds ties to even, saturates, and packs the even index low") {
  const Tensor x({9}, {0.25, 0.75, -1.25, 1.75, 2.5, 3.5, 5, -7.9, -0.1});
  const BlockQuantized got = block_quantize(x, mxfp4);
  CHECK(same_bits(got.values, Tensor({9}, {0, 1, -1, 2, 2, 4, 4, -6, -0.0})));
  CHECK(same_bits(got.codes, from_codes({5}, {0x20, 0x4a, 0x64, 0xf6, 0x08}, DType::f4e2m1x2)));
  CHECK(same_bits(got.scales, from_codes({1}, {127}, DType::f8e8m0)));
  CHECK(same_bits(slice(decode_codes(got.codes), 0, {0, 9}), got.values));
}

TEST_CASE("OCP's scale rounds down and may clip, and NVIDIA's rounds up") {
  const Tensor x({7, 1}, {448, 449, 511, 255, 0, 0x1p-130, HUGE_VAL});
  const BlockQuantized ocp = block_quantize(x, mxfp8);
  CHECK(same_bits(ocp.scales, from_codes({7, 1}, {127, 127, 127, 126, 0, 0, 255}, DType::f8e8m0)));
  CHECK(same_bits(ocp.values, Tensor({7, 1}, {448, 448, 448, 224, 0, 0x1p-130, NAN})));
  const BlockQuantized nvidia = block_quantize(x, mxfp8, {ScaleRule::nvidia});
  CHECK(
      same_bits(nvidia.scales, from_codes({7, 1}, {127, 128, 128, 127, 0, 0, 254}, DType::f8e8m0)));
  CHECK(same_bits(nvidia.values, Tensor({7, 1}, {448, 448, 512, 256, 0, 0x1p-130, HUGE_VAL})));
}

TEST_CASE(
    "by NVIDIA's rule an inf takes the largest scale and code, and only a NaN the scale NaN") {
  const Tensor x({2, 2}, {-HUGE_VAL, 1, HUGE_VAL, NAN});
  for (const BlockFormat format : {mxfp8, mxfp4}) {
    const BlockQuantized got = block_quantize(x, format, {ScaleRule::nvidia});
    CHECK(same_bits(got.scales, from_codes({2, 1}, {0xfe, 0xff}, DType::f8e8m0)));
    CHECK(decode_codes(got.codes).to_vector()[0] == (format == mxfp8 ? -448 : -6));
    CHECK(same_bits(got.values, Tensor({2, 2}, {-HUGE_VAL, 0, NAN, NAN})));
  }
}

TEST_CASE("nvfp4 and fp8 keep the tensor's scale apart, and rows may have their own") {
  const Tensor x({3, 2}, {5376, 1000, 25, -7, 0x1p-5, 0});
  const BlockQuantized ocp = block_quantize(x, nvfp4);
  CHECK(ocp.tensor_scale.item() == 2);
  CHECK(same_bits(ocp.scales, Tensor({3, 1}, {448, 2, 0x1p-6}, DType::f8e4m3)));
  CHECK(same_bits(ocp.values, Tensor({3, 2}, {2688, 448, 12, -4, 0x1p-6, 0})));
  CHECK(block_quantize(x, nvfp4, {ScaleRule::nvidia}).scales.to_vector()[2] == 0x1p-9);

  const BlockQuantized rows = block_quantize(x, fp8_e4m3, {.amax = Tensor({3, 1}, {896, 28, 0})});
  CHECK(same_bits(rows.tensor_scale, Tensor({3, 1}, {2, 0x1p-4, 1})));
  CHECK(same_bits(rows.values, Tensor({3, 2}, {448, 448, 384, -112, 0x1p-5, 0})));
  CHECK(block_quantize(x, fp8_e5m2).values.to_vector()[0] == 57344);

  for (const ScaleRule rule : {ScaleRule::ocp, ScaleRule::nvidia}) {
    for (const double size : {0.0, 0x1p-140}) {
      const BlockQuantized tiny = block_quantize(Tensor({2}, {size, 0}), nvfp4, {rule});
      CHECK(same_bits(tiny.values * tiny.tensor_scale, zeros({2})));
    }
    CHECK(
        std::isnan(block_quantize(Tensor({2}, {HUGE_VAL, 1}), nvfp4, {rule}).tensor_scale.item()));
  }
  CHECK_REFUSES(block_quantize(x, nvfp4, {.amax = ones({2})}), "[3, 1]");
  CHECK_REFUSES(block_quantize(x, nvfp4, {.amax = full({}, -1)}), "magnitude");
  CHECK_REFUSES(block_quantize(ones({}), mxfp8), "[..., K]");
}

TEST_CASE("a short last block is one that zeros fill, and ranks change no bit") {
  const Tensor x = uneven({5, 41});
  for (const BlockFormat format : with_blocks) {
    const Tensor filled = block_quantize(concatenate({x, zeros({5, 23})}, 1), format).values;
    CHECK(same_bits(block_quantize(x, format).values, slice(filled, 1, {0, 41})));
    for (const Tensor& y : {x, reshape(x, {205}), zeros({0, 8}), zeros({2, 0})}) {
      const NamedTensors dense =
          evaluate_op("block_quantize", {{"x", y}}, {{"format", to_string(format)}});
      const OpOptions split{{"format", to_string(format)}, {"ranks", 7}};
      for (const auto& entry : evaluate_op("block_quantize", {{"x", y}}, split))
        CHECK(same_bits(entry.second, dense.at(entry.first)));
      CHECK(cause_of(judge("block_quantize", {{"x", y}}, dense, split)) ==
            to_string(status_of(false, y.numel() == 0)));
    }
  }
}

TEST_CASE("swizzled scales lie in padded tiles of 128 by 4") {
  const Tensor scales = cast(1 + random_integers({130, 6}, 200, {}), DType::u8);
  const std::vector<double> plain = scales.to_vector();
  std::vector<double> tiles(4 * 512);
  for (int r = 0; r < 130; ++r) {
    for (int c = 0; c < 6; ++c)
      tiles[512 * (r / 128 * 2 + c / 4) + 16 * (r % 32) + 4 * (r % 128 / 32) + c % 4] =
          plain[6 * r + c];
  }
  CHECK(same_bits(swizzle_scales(scales), Tensor({2048}, tiles, DType::u8)));
  CHECK(same_bits(unswizzle_scales(swizzle_scales(scales), {130, 6}), scales));
  CHECK_REFUSES(unswizzle_scales(scales, {130, 6}), "2048");
}

TEST_CASE("block_quantize names the usual faults") {
  const Tensor x = uneven({128, 128});
  for (const BlockFormat format : with_blocks) {
    CAPTURE(to_string(format));
    const auto cause = [&](const char* name, const Tensor& result, bool swizzle = false) {
      return cause_of(judge("block_quantize", {{"x", x}}, {{name, result}},
                            {{"format", to_string(format)}, {"swizzle", swizzle}}));
    };
    const auto decoded = [](const BlockQuantized& y) { return y.values * y.tensor_scale; };
    const BlockQuantized right = block_quantize(x, format);
    const Tensor bytes = bytes_as(DType::u8, right.codes);
    const Tensor codes = decode_codes(right.codes);
    const Tensor scales = take(decode_codes(right.scales), 1,
                               arange(128) / static_cast<double>(block_length(format)));
    CHECK(cause("codes", bytes) == "pass");
    CHECK(cause("scales", swizzle_scales(bytes_as(DType::u8, right.scales)), true) == "pass");
    CHECK(cause("out", cast(decoded(right), DType::bf16)) == "narrow-result");

    CHECK(cause("codes", select(equal(reshape(arange(bytes.numel()), bytes.shape()), 9), bytes + 1,
                                bytes)) != "pass");
    CHECK(cause("out", decoded(right) * (1 + 1e-5)) == "scaled");
    CHECK(cause("out", transpose(decoded(block_quantize(transpose(x), format)))) == "block-axis");
    CHECK(cause("scales", swizzle_scales(right.scales)) == "swizzled-scales");
    CHECK(cause("scales", right.scales, true) == "swizzled-scales");
    CHECK(cause("out", codes / scales * right.tensor_scale) == "scale-inverted");
    CHECK(cause("out", decoded(right) * scales) == "scale-twice");
    const double most = format == mxfp8 ? 240 : 4;
    CHECK(cause("out", maximum(minimum(codes, most), -most) * scales * right.tensor_scale) ==
          "early-saturation");
    if (format != mxfp8) CHECK(cause("codes", bytes * 16 + bytes / 16) == "swapped-nibbles");
    if (format == mxfp8)
      CHECK(cause("codes", cast(x / scales, DType::f8e4m3)) == "missing-saturation");
    if (format == nvfp4) continue;
    CHECK(cause("scales", block_quantize(x, format, {ScaleRule::nvidia}).scales) == "scale-rule");
    CHECK(cause("scales", 254 - bytes_as(DType::u8, right.scales)) == "scale-inverted");
    CHECK_REFUSES(cause("scales", decode_codes(right.scales)), "f8e8m0");
  }
}

TEST_CASE("nvfp4 may break a tie either way, but only within f32's rounding of it") {
  // The tensor's scale is 1. Row 1's scale is near the tie 1.0625, and row 0's second code
  // near 2.5.
  const auto cause = [](double off, const char* name, const Tensor& result) {
    const Tensor x({2, 2}, {2688, 448 * 2.5 * (1 - off), 6 * 1.0625 * (1 - off), 0});
    return cause_of(judge("block_quantize", {{"x", x}}, {{name, result}}, {{"format", "nvfp4"}}));
  };
  const NamedTensors upwards{{"scales", Tensor({2, 1}, {448, 1.125}, DType::f8e4m3)},
                             {"codes", from_codes({2, 1}, {0x57, 0x07}, DType::u8)},
                             {"out", Tensor({2, 2}, {2688, 448 * 3, 6.75, 0})}};
  for (const auto& entry : upwards) {
    CAPTURE(entry.first);
    CHECK(cause(4 * 0x1p-22, entry.first.c_str(), entry.second) == "pass");
    CHECK(cause(6 * 0x1p-22, entry.first.c_str(), entry.second) != "pass");
  }
  CHECK(cause(0, "codes", from_codes({2, 1}, {0x67, 0x07}, DType::u8)) != "pass");
}

}  // namespace
}  // namespace goldshard::test
