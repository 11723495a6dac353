#include <goldshard/parallel/quantized_linear.hpp>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/comm/run_ranks.hpp>

#include "support/checks.hpp"

namespace goldshard {
namespace {

// The output and the input's gradient.
template <class Layer>
std::pair<Tensor, Tensor> forward_and_backward(const Layer& layer, const Tensor& input) {
  const Variable x(input);
  const Variable y = layer(x);
  backward(y, cast(normal(y.shape(), {.seed = 9}), y.dtype()));
  return {y.value(), x.grad()};
}

TEST_CASE("quantized layers, whole or sharded, have the bits of a Linear on the decoded weight") {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const Linear dense("layer", 160, 11, {.dtype = dtype});
    const QuantizedLinear layer(dense, {.bits = 3, .group_size = 32});
    const Tensor x = cast(normal({2, 3, 160}, {.seed = 1}), dtype);
    const auto expected = forward_and_backward(
        Linear(Parameter("decoded", dequantize(layer.weight())), dense.bias()), x);
    const auto check = [&](const auto& other) {
      const auto actual = forward_and_backward(other, x);
      CHECK(same_bits(actual.first, expected.first));
      CHECK(same_bits(actual.second, expected.second));
    };
    check(layer);
    // With 7 ranks some hold no group, and some no row of a fused part.
    for (const int ranks : {1, 2, 3, 7}) {
      run_ranks(ranks, [&](const Group& group) {
        const Sharding fused{.split = Split::balanced, .fused = {8, 3}};
        check(QuantizedColumnParallelLinear(layer, group, {fused, /*gather_output=*/true}));
        check(QuantizedRowParallelLinear(layer, group, {{Split::balanced}, RowInput::whole}));
      });
    }
  }
}

TEST_CASE("both quantized layers multiply in the format that they are given") {
  const QuantizedLinear layer(Linear("layer", 64, 6), {.group_size = 32});
  const Linear decoded(Parameter("w", dequantize(layer.weight())), Parameter("b", *layer.bias()));
  const Tensor x = normal({2, 3, 64}, {.seed = 1});
  const LowPrecision precision{LinearFormat::mxfp4};
  const auto expected =
      forward_and_backward(ColumnParallelLinear(decoded, Group(), {.precision = precision}), x);
  CHECK_FALSE(same_bits(expected.first, layer(constant(x)).value()));
  const auto both = [&](const Group& g) {
    const QuantizedColumnParallelLinear column(layer, g,
                                               {.gather_output = true, .precision = precision});
    const QuantizedRowParallelLinear row(layer, g,
                                         {.input = RowInput::whole, .precision = precision});
    return std::vector{forward_and_backward(column, x), forward_and_backward(row, x)};
  };
  for (const int ranks : {1, 2}) {
    const auto results = run_ranks(ranks, both);
    for (const auto& [y, dx] : results.back()) {
      CHECK(same_bits(y, expected.first));
      CHECK(same_bits(dx, expected.second));
    }
  }
}

TEST_CASE("a weight stored input first is still grouped along its inputs") {
  const Tensor w = normal({64, 128}, {.seed = 2});
  const QuantizedLinear layer(Linear(Parameter("w", w), {}, WeightLayout::in_out));
  CHECK(same_bits(layer.weight().codes(), quantize(transpose(w)).codes()));
}

TEST_CASE("a row split keeps each group with its own scale") {
  // Every code is 1, so a rank that restarted its groups at the first scale would give 384.
  const QuantizedLinear layer("w", {full({1, 12}, 0x11111111, DType::u32),
                                    Tensor({1, 3}, {1, 10, 100}),
                                    zeros({1, 3}),
                                    {.bits = 4, .group_size = 32}});
  run_ranks(2, [&](const Group& group) {
    const QuantizedRowParallelLinear row(layer, group, {.sharding = {Split::balanced}});
    const std::int64_t features = group.is_main() ? 64 : 32;
    CHECK(row.local().weight().shape() == Shape{1, features});
    CHECK(row(constant(ones({1, features}))).value().item() == 3552);
    CHECK_REFUSES(QuantizedRowParallelLinear(layer, group),
                  "groups of 32: cannot split 96 input features in runs of 32 evenly over 2 ranks");
  });
}

TEST_CASE("a layer that cannot be quantized is refused by name") {
  CHECK_REFUSES(QuantizedLinear(Linear("up", 48, 4)), "\"up.weight\": quantize: the last axis");
  CHECK_REFUSES(QuantizedLinear("w", quantize(ones({4, 64})), ones({5})), "needs a bias f32[4]");
  CHECK_REFUSES(QuantizedLinear("w", quantize(ones({2, 4, 64}))), "needs a matrix");
  run_ranks(2, [](const Group& group) {
    CHECK_REFUSES(QuantizedLinear(RowParallelLinear(Linear("down", 128, 4), group).local()),
                  "quantize first");
  });
}

}  // namespace
}  // namespace goldshard
