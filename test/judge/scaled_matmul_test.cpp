#include <cmath>
#include <map>

#include "judge/verdicts.hpp"

namespace goldshard::test {
namespace {

Tensor product(const NamedTensors& inputs, const OpOptions& options = {}) {
  return evaluate_op("scaled_matmul", inputs, options).at("out");
}

std::string cause_for(const NamedTensors& inputs, const Tensor& out,
                      const OpOptions& options = {}) {
  return cause_of(judge("scaled_matmul", inputs, {{"out", out}}, options));
}

NamedTensors changed(NamedTensors inputs, const std::string& name, const Tensor& value) {
  inputs[name] = value;
  return inputs;
}

NamedTensors fp8_inputs(const Shape& mkn, const Shape& scale_a, const Shape& scale_b,
                        double mean = 0) {
  return {{"a", cast(40 * (mean + normal({mkn[0], mkn[1]}, {.name = "a"})), DType::f8e4m3)},
          {"b", cast(40 * (mean + normal({mkn[1], mkn[2]}, {.name = "b"})), DType::f8e4m3)},
          {"scale_a", 0.01 + uniform(scale_a, {.name = "scale_a"})},
          {"scale_b", 0.01 + uniform(scale_b, {.name = "scale_b"})}};
}

TEST_CASE("scaled_matmul rounds once, however many bits a code times its scale has") {
  // 1.125 (1 + 2^-23) has 27 bits, and the bias leaves only the last of them.
  const NamedTensors inputs{{"a", full({1, 1}, 1.125, DType::f8e4m3)},
                            {"b", ones({1, 1}, DType::f8e5m2)},
                            {"scale_a", full({}, 1 + 0x1p-23)},
                            {"scale_b", full({}, 1 - 0x1p-23)},
                            {"bias", full({1}, -1.125)}};
  CHECK(same_bits(product(inputs), full({1, 1}, -1.125 * 0x1p-46)));
  CHECK(product(changed(inputs, "b", full({1, 1}, HUGE_VAL, DType::f8e5m2))).item() == HUGE_VAL);
  CHECK_REFUSES(product(changed(inputs, "scale_a", full({}, 0x1.fp127))), "beyond the range");
}

TEST_CASE("scale_result multiplies a result in fp8 before its one rounding, and no other") {
  // 19 is a tie in e4m3, and would go to 20. The result is 19 (1 - 2^-46), which is 19 in f32.
  const NamedTensors inputs{
      {"a", full({1, 1}, 18, DType::f8e4m3)}, {"b", ones({1, 1}, DType::f8e4m3)},
      {"scale_a", full({}, 1 + 0x1p-23)},     {"scale_b", ones({})},
      {"bias", full({1}, 1 + 0x1p-23)},       {"scale_result", full({}, 1 - 0x1p-23)}};
  const OpOptions e4m3{{"out_dtype", "f8e4m3"}};
  const auto with_scale = [&](double scale) {
    return changed(inputs, "scale_result", full({}, scale));
  };
  CHECK(same_bits(product(inputs, e4m3), full({1, 1}, 18, DType::f8e4m3)));
  CHECK(product(with_scale(0.25), e4m3).item() == 5);
  CHECK(product(with_scale(-100), e4m3).item() == -448);
  CHECK(product(with_scale(1e4), {{"out_dtype", "f8e5m2"}}).item() == 57344);
  CHECK(product(with_scale(0.25), {{"out_dtype", "bf16"}}).item() == 19);
  CHECK_REFUSES(product(changed(inputs, "scale_result", ones({2})), e4m3), "one finite number");
}

TEST_CASE("a kernel's fp8 result is judged with scale_result") {
  const NamedTensors plain = changed(fp8_inputs({16, 64, 16}, {}, {}), "scale_a", full({}, 0.001));
  const OpOptions e4m3{{"out_dtype", "f8e4m3"}, {"ranks", 3}};
  const Tensor sums = product(plain);
  for (const double scale : {0.3, 50.0}) {  // The second saturates.
    const NamedTensors inputs = changed(plain, "scale_result", full({}, scale));
    const auto cause = [&](const Tensor& out) {
      return cause_for(inputs, saturating_cast(out, DType::f8e4m3), e4m3);
    };
    CHECK(cause(sums * scale) == "pass");
    CHECK(cause(sums) != "pass");
    CHECK(cause(sums / scale) == "scale-inverted");
  }
}

TEST_CASE("scales apply to the tensor, to rows, or to blocks of 128") {
  const std::vector<std::pair<Shape, Shape>> shapes{
      {{}, {1}}, {{130, 1}, {1, 131}}, {{130}, {131}}, {{130, 3}, {3, 2}}, {{2, 3}, {3, 131}}};
  for (const auto& pair : shapes) {
    const NamedTensors inputs = fp8_inputs({130, 260, 131}, pair.first, pair.second);
    const auto decoded = [](const Tensor& codes, Tensor scales) {
      for (const int axis : {0, 1}) {
        const std::int64_t size = codes.size(axis);
        const double length = scales.size(axis) == size ? 1 : scales.size(axis) == 1 ? 999 : 128;
        scales = take(scales, axis, arange(size) / length);
      }
      return cast(codes, DType::f64) * cast(scales, DType::f64);
    };
    const Tensor& of_a = inputs.at("scale_a");
    const Tensor& of_b = inputs.at("scale_b");
    const Tensor right =
        matmul(decoded(inputs.at("a"), of_a.ndim() < 2 ? reshape(of_a, {-1, 1}) : of_a),
               decoded(inputs.at("b"), of_b.ndim() < 2 ? reshape(of_b, {1, -1}) : of_b));
    CHECK(relative_error(product(inputs), right) < 0x1p-24);
    CHECK(same_bits(product(inputs, {{"ranks", 3}}), product(inputs)));
  }
  CHECK(same_bits(product(fp8_inputs({2, 0, 3}, {}, {})), zeros({2, 3})));
  CHECK(product(fp8_inputs({0, 4, 3}, {0, 1}, {})).shape() == Shape{0, 3});
  CHECK_REFUSES(product(fp8_inputs({4, 8, 4}, {1, 4}, {})), "[4, 1]");
  const NamedTensors inputs = fp8_inputs({4, 8, 4}, {}, {});
  CHECK_REFUSES(product(changed(inputs, "b", ones({7, 4}, DType::f8e4m3))), "differ in K");
  CHECK_REFUSES(product(changed(inputs, "a", ones({4, 8}))), "f8e4m3");
  CHECK_REFUSES(product(changed(inputs, "a", ones({4, 8}, DType::u8))), "--format");
  CHECK_REFUSES(product(changed(inputs, "bias", ones({3}))), "4 columns");
  CHECK_REFUSES(product(inputs, {{"hardware", "a100"}}), "no measurement");
}

TEST_CASE("block formats multiply as their decoded values do, and their faults are named") {
  for (const BlockFormat format : {BlockFormat::mxfp8, BlockFormat::mxfp4, BlockFormat::nvfp4}) {
    CAPTURE(to_string(format));
    const auto quantized = [&](const char* name) {
      return block_quantize(
          normal({128, 128}, {.name = name}) * exp(normal({128, 128}, {.seed = 1, .name = name})),
          format);
    };
    const BlockQuantized a = quantized("a");
    const BlockQuantized b = quantized("b");
    const NamedTensors inputs{{"a", a.codes},
                              {"b", transpose(b.codes)},
                              {"scale_a", a.scales},
                              {"scale_b", b.scales},
                              {"tensor_scale_a", a.tensor_scale},
                              {"tensor_scale_b", b.tensor_scale}};
    const Tensor right = matmul(a.values, transpose(b.values)) * (a.tensor_scale * b.tensor_scale);
    CHECK(relative_error(product(inputs), right) < 0x1p-22);
    CHECK(cause_for(inputs, right) == "pass");
    CHECK(cause_for(inputs, right * 1.0001) == "scaled");

    NamedTensors bytes = inputs;
    for (const char* name : {"a", "b"}) bytes[name] = bytes_as(DType::u8, bytes[name]);
    for (const char* name : {"scale_a", "scale_b"})
      bytes[name] = swizzle_scales(bytes_as(DType::u8, bytes[name]));
    const OpOptions as_stored{{"format", to_string(format)}, {"swizzle", true}};
    CHECK(same_bits(product(bytes, as_stored), product(inputs)));
    CHECK_REFUSES(product(bytes, {{"format", to_string(format)}}), "--swizzle");

    const auto with = [&](const char* name, const Tensor& x) {
      return product(changed(inputs, name, reshape(x, inputs.at(name).shape())));
    };
    CHECK(cause_for(bytes, with("scale_b", swizzle_scales(b.scales)), as_stored) ==
          "swizzled-scales");
    CHECK(cause_for(inputs, with("scale_a", unswizzle_scales(a.scales, a.scales.shape()))) ==
          "swizzled-scales");
    CHECK(cause_for(inputs, with("scale_b", transpose(b.scales))) == "block-axis");
    if (format == BlockFormat::mxfp8) continue;
    CHECK(cause_for(inputs, with("a", bytes.at("a") * 16 + bytes.at("a") / 16)) ==
          "swapped-nibbles");
    if (format == BlockFormat::nvfp4)
      CHECK(cause_for(inputs, right * a.tensor_scale) == "scale-twice");
  }
}

TEST_CASE("a scale that is inverted or applied twice is named, even if it is one number") {
  for (const NamedTensors& inputs :
       {fp8_inputs({16, 256, 16}, {}, {}), fp8_inputs({16, 256, 16}, {16, 1}, {1, 16})}) {
    const Tensor right = product(inputs);
    const Tensor& of_a = inputs.at("scale_a");
    const Tensor& of_b = inputs.at("scale_b");
    CHECK(cause_for(inputs, right / of_b / of_b) == "scale-inverted");
    CHECK(cause_for(inputs, cast(right * of_a * of_b, DType::bf16)) == "scale-twice");
    CHECK(cause_for(inputs, right * 3) == "scaled");
    CHECK(cause_for(inputs, right * 0) == "zeroed");
  }
}

// No digest guards an allowance.
TEST_CASE("scaled_matmul's resolutions are pinned, and are the least factors that fail") {
  const NamedTensors inputs = fp8_inputs({64, 1024, 64}, {64, 1}, {1, 64});
  const Tensor right = cast(product(inputs), DType::f64);
  const std::map<std::string, double> pins{{"b200", 1.89e-5}, {"h100", 0.0111}, {"ada", 0.0145}};
  for (const auto& pin : pins) {
    const OpOptions on{{"hardware", pin.first}};
    const double resolution =
        judge("scaled_matmul", inputs, {{"out", right}}, on).tensors[0].resolution;
    CHECK_MESSAGE(std::abs(resolution / pin.second - 1) < 0.02, pin.first, ": ", resolution);
    CHECK(cause_for(inputs, right * (1 + resolution / 2), on) == "pass");
    CHECK(cause_for(inputs, right * (1 + resolution * 1.5), on) != "pass");
  }
}

TEST_CASE("sums of 13 fraction bits pass only with --hardware, which still sees a wrong product") {
  for (const double mean : {0, 2}) {
    for (const std::int64_t depth : {32, 1024}) {
      for (const Hardware gpu : {Hardware::ada, Hardware::h100}) {
        INFO(to_string(gpu), " with K = ", depth, " and a mean of ", mean);
        const NamedTensors inputs = fp8_inputs({32, depth, 32}, {32, 1}, {1, 32}, mean);
        const OpOptions on{{"hardware", to_string(gpu)}};
        const Tensor out =
            mma(inputs.at("a"), inputs.at("b"), gpu) * inputs.at("scale_a") * inputs.at("scale_b");
        CHECK(cause_for(inputs, out) == "narrow-accumulator");
        CHECK(cause_for(inputs, out, on) == "pass");
        CHECK(cause_for(inputs, product(inputs), on) == "pass");
        CHECK(cause_for(inputs, out, {{"hardware", "b200"}}) != "pass");
        CHECK(cause_for(inputs, product(inputs) * (depth == 32 ? 1.01 : 1.1), on) != "pass");
      }
    }
  }
}

}  // namespace
}  // namespace goldshard::test
