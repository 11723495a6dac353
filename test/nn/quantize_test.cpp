#include <goldshard/nn/quantize.hpp>

#include <cmath>

#include <goldshard/tensor/sum.hpp>

#include "nn/dequantize.hpp"
#include "support/checks.hpp"

namespace goldshard {
namespace {

struct MlxCase {
  DType dtype;
  Quantization format;
  const char* codes;
  const char* scales;
  const char* biases;
};

#include "fixtures/mlx_quantize.inc"

Tensor rows_from_hex(const std::string& digits, DType dtype) {
  std::vector<std::uint8_t> bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    bytes.push_back(std::stoi(digits.substr(i, 2), nullptr, 16));
  }
  const std::int64_t columns = std::ssize(bytes) / size_of(dtype) / mlx_shape[0];
  return Tensor::from_bytes({mlx_shape[0], columns}, dtype, bytes.data(), std::ssize(bytes));
}

// Reads the codes one bit at a time, and leaves the arithmetic to an exact `Sum`.
Tensor dequantize_slowly(const QuantizedTensor& w) {
  const auto words = w.codes().to_vector<std::uint32_t>();
  const int bits = w.format().bits;
  std::vector<double> codes(numel(w.shape()));
  for (std::size_t bit = 0; bit < 32 * words.size(); ++bit) {
    codes[bit / bits] += ((words[bit / 32] >> bit % 32) & 1U) << bit % bits;
  }
  const Shape grouped{w.scales().numel(), w.format().group_size};
  const Sum total = Sum::product(Tensor(grouped, codes), reshape(w.scales(), {-1, 1})) +
                    Sum(broadcast_to(reshape(w.biases(), {-1, 1}), grouped));
  return reshape(total.round(w.dtype()), w.shape());
}

TEST_CASE("quantize gives MLX's codes, scales and biases, and dequantize rounds once") {
  const Tensor weight = rows_from_hex(mlx_weight, DType::f32);
  for (const MlxCase& mlx : mlx_cases) {
    INFO(to_string(mlx.dtype), ", ", mlx.format.bits, " bits, groups of ", mlx.format.group_size);
    const QuantizedTensor w = quantize(cast(weight, mlx.dtype), mlx.format);
    CHECK(same_bits(w.codes(), rows_from_hex(mlx.codes, DType::u32)));
    CHECK(same_bits(w.scales(), rows_from_hex(mlx.scales, mlx.dtype)));
    CHECK(same_bits(w.biases(), rows_from_hex(mlx.biases, mlx.dtype)));
    CHECK(same_bits(dequantize(w), dequantize_slowly(w)));
  }
}

TEST_CASE("a tiny bias breaks a tie, which a sum in f64 would lose") {
  // 3 · (1 + 2^-23) lies halfway between two floats.
  const Tensor threes = full({2, 2}, 0xffffffff, DType::u32);
  const QuantizedTensor w(threes, full({2, 1}, 1 + 0x1p-23), Tensor({2, 1}, {-0x1p-90, 0x1p-90}),
                          {.bits = 2, .group_size = 32});
  CHECK(same_bits(slice(dequantize(w), 1, {0, 1}), Tensor({2, 1}, {3 + 0x1p-22, 3 + 0x1p-21})));
}

TEST_CASE("dequantize rounds once whatever the sizes of a scale and its bias") {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int bits : {3, 4, 8}) {
      const Tensor codes = cast(random_integers({8, bits}, std::int64_t{1} << 32, {}), DType::u32);
      const Tensor scales = cast(normal({8, 1}, {.seed = 1}), dtype);
      for (const double size : {0.0, 0x1p-22, 0x1p-12, 0x1p-4, 9.0, 0x1p13, HUGE_VAL}) {
        INFO(to_string(dtype), ", ", bits, " bits, biases of ", size);
        const QuantizedTensor w(codes, scales, cast(normal({8, 1}, {.seed = 2}) * size, dtype),
                                {bits, 32});
        CHECK(same_bits(dequantize(w), dequantize_slowly(w)));
      }
    }
  }
}

TEST_CASE("one row times a weight that is decoded in pieces has the bits of the plain product") {
  const Range columns{5, 1000};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const QuantizedTensor w = quantize(cast(normal({70, 1024}, {.seed = 1}), dtype));
    const Tensor x = cast(normal({1, 1, columns.size()}, {.seed = 2}), dtype);
    const Sum plain = Sum::matmul(x, transpose(slice(dequantize(w), 1, columns)));
    CHECK(same_bits(quantized_product(x, w, columns).round(dtype), plain.round(dtype)));
    // All but the last digits cancel, so that every addend is needed again.
    const Sum most(-plain.round(DType::f32));
    CHECK(same_bits((quantized_product(x, w, columns) + most).round(DType::f32),
                    (plain + most).round(DType::f32)));
  }
}

TEST_CASE("a value comes back within one step, from a view with several leading axes") {
  const Tensor dense = transpose(normal({2, 128, 3}, {.seed = 1}));
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    const QuantizedTensor w = quantize(dense, {.bits = bits});
    CHECK(w.shape() == dense.shape());
    CHECK(w.byte_count() == 12 * (64 * bits / 8 + 2 * 4));
    const Tensor error = max(reshape(abs(dequantize(w) - dense), {2, 3, 2, 64}), -1);
    CHECK(all(less_equal(error, 1.001 * abs(w.scales()))));
  }
}

TEST_CASE("slicing keeps the codes of whole groups, and refuses to cut one") {
  const QuantizedTensor w = quantize(normal({5, 128}, {.seed = 2}), {.bits = 3, .group_size = 32});
  const Slice whole(w.shape());
  for (const Slice& part : {whole.with(0, Range{1, 4}), whole.with(1, {{96, 128}, {0, 64}}),
                            whole.with(1, Range{128, 128})}) {
    CHECK(same_bits(dequantize(slice(w, part)), slice(dequantize(w), part)));
  }
  CHECK_REFUSES(slice(w, whole.with(1, Range{0, 48})), "[0, 48) cut a quantization group of 32");
  CHECK_REFUSES(slice(w, Slice({5, 64})), "is not part of");
}

TEST_CASE("what cannot be quantized is refused by name") {
  const Tensor w = ones({2, 64});
  CHECK_REFUSES(quantize(w, {.bits = 7}), "7 bits");
  CHECK_REFUSES(quantize(w, {.group_size = 16}), "groups of 16");
  CHECK_REFUSES(quantize(w, {.group_size = 128}), "f32[2, 64] is no whole number of groups of 128");
  CHECK_REFUSES(quantize(ones({64})), "two or more axes");
  CHECK_REFUSES(quantize(cast(w, DType::i32)), "not i32[2, 64]");
  CHECK_REFUSES(quantize(w * INFINITY), "an infinity or a NaN");
  CHECK_REFUSES(quantize(concatenate({w * 3e38, w * -3e38}, 1), {.group_size = 128}), "spans more");

  const QuantizedTensor good = quantize(w);
  CHECK_REFUSES(QuantizedTensor(good.codes(), good.scales(), good.biases(), {.bits = 8}),
                "need codes u32[2, 16], not u32[2, 8]");
  CHECK_REFUSES(QuantizedTensor(good.codes(), good.scales(), ones({2}), {}), "the biases f32[2]");
}

}  // namespace
}  // namespace goldshard
