#include <array>
#include <cmath>

#include "judge/op_verdicts.hpp"
#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/op_inputs.hpp"
#include "support/oracle.hpp"

namespace goldshard::test {
namespace {

constexpr std::array floats{DType::f32, DType::f16, DType::bf16};

TEST_CASE("matmul, sum and all_reduce round the exact result once, to any dtype") {
  std::uint64_t seed = 0;
  for (const std::string& kind : data_kinds()) {
    for (const DType from : floats) {
      const auto [a, b] = hard_operands(kind, {4, 6, 3}, from, ++seed);
      const Tensor bias = cast(normal({b.size(1)}, {.seed = seed}), from);
      const int terms = static_cast<int>(a.size(1));
      for (const DType to : floats) {
        INFO(kind, " from ", to_string(from), " to ", to_string(to));
        const OpSettings split{.ranks = 1 + static_cast<int>(++seed % 8), .out_dtype = to};
        CHECK(same_bits(out_of("matmul", {{"a", a}, {"b", b}, {"bias", bias}}, split),
                        exact_matmul(a, b, to, bias)));
        CHECK(same_bits(out_of("sum", {{"x", a}}, split), exact_row_sums(a, to)));
        const NamedTensors rows{{"x", transpose(a)}};
        CHECK(same_bits(out_of("all_reduce", rows, {.out_dtype = to}), exact_row_sums(a, to)));
        CHECK(same_bits(out_of("all_reduce", rows, {.out_dtype = to, .reduce = ReduceOp::avg}),
                        exact_row_sums(a, to, terms)));
      }
    }
  }
}

TEST_CASE("functions and casts do not round twice") {
  // In f32 each result is a tie of bf16, which the exact one misses.
  const OpSettings narrow{.out_dtype = DType::bf16};
  const Tensor above = full({1}, 1 + 0x1p-7, DType::bf16);
  const auto check = [&](const std::string& name, const Tensor& x) {
    CAPTURE(name);
    CHECK(out_of(name, {{"x", x}}, {.out_dtype = DType::f32}).item() == 1 + 0x1p-8);
    CHECK(same_bits(out_of(name, {{"x", x}}, narrow), above));
  };
  check("cast", full({1}, 1 + 0x1p-8 + 0x1p-40, DType::f64));
  check("exp", full({1}, std::log1p(0x1p-8) + 0x1p-28));
  check("sqrt", full({1}, (1 + 0x1p-8) * (1 + 0x1p-8) + 0x1p-23));
  CHECK(out_of("exp", {{"x", ones({}, DType::bf16)}}, {.out_dtype = DType::f32}).item() ==
        2.718281828F);
}

TEST_CASE("special values: one NaN, and the sign of zero") {
  const std::vector<std::uint32_t> bits{0xffc12345};
  const Tensor odd_nan = Tensor::from_bytes({1, 1}, DType::f32, bits.data(), 4);
  for (const char* name : {"cast", "all_reduce", "broadcast", "all_gather", "sum", "sin", "relu"}) {
    CAPTURE(name);
    CHECK(same_bits(reshape(out_of(name, {{"x", odd_nan}}), {}), full({}, std::nan(""))));
  }
  const NamedTensors zeros{{"x", Tensor({2, 2}, {-0.0, -0.0, -0.0, 0.0})}};
  for (const DType dtype : floats) {
    CHECK(same_bits(out_of("all_reduce", zeros, {.out_dtype = dtype}),
                    Tensor({2}, {-0.0, 0.0}, dtype)));
    CHECK(same_bits(out_of("sum", zeros, {.out_dtype = dtype}), Tensor({2}, {0.0, 0.0}, dtype)));
  }
  CHECK(same_bits(out_of("matmul", {{"a", ones({2, 0})}, {"b", ones({0, 1})}}, {.ranks = 2}),
                  full({2, 1}, 0)));
}

TEST_CASE("collectives give what each rank ends with") {
  const auto integers = [](const Shape& shape, const std::vector<double>& values) {
    return Tensor(shape, values, DType::i32);
  };
  const NamedTensors x{{"x", integers({2, 2}, {1, 2, 30, 40})}};
  const OpSettings last{.reduce = ReduceOp::prod, .root = 1};
  CHECK(same_bits(out_of("reduce", x, last), integers({2}, {30, 80})));
  CHECK(same_bits(out_of("reduce_scatter", x), integers({2, 1}, {31, 42})));
  CHECK(same_bits(out_of("all_gather", x), x.at("x")));
  CHECK(same_bits(out_of("gather", x, last), x.at("x")));
  CHECK(same_bits(out_of("broadcast", x, last), integers({2}, {30, 40})));
  CHECK(same_bits(out_of("scatter", x, last), integers({2, 1}, {30, 40})));
  CHECK(same_bits(out_of("all_to_all", x), integers({2, 2}, {1, 30, 2, 40})));
}

// The allowances come from formulas in f64 that share no code with the layers. A result
// that equals the reference passes without a look at them, so the last check swaps the two.
TEST_CASE("every op ignores --ranks, matches its formula, and fails a result that is 25% off") {
  for (const Op& op : ordinary_ops()) {
    for (const DType dtype : floats) {
      INFO(op.name, " in ", to_string(dtype));
      const OpCall call =
          read_call(op, as_source(inputs_for(op, dtype)), {.label_smoothing = 0.1, .step = 3});
      const NamedTensors outputs = run_op(op, call);
      OpCall split = call;
      split.ranks = 3;
      NamedTensors wrong;
      for (const auto& entry : run_op(op, split)) {
        const Tensor& value = entry.second;
        CHECK(same_bits(value, outputs.at(entry.first)));
        wrong[entry.first] = is_float(value.dtype()) ? value * 1.25 : value + 1;
      }
      for (const OutputVerdict& output : judge(op, call, outputs, as_source(wrong)).outputs) {
        CHECK_MESSAGE(output.mismatch.outliers > 0, output.name);
      }
      const Results formulas = op.formula(call);
      for (const OutputVerdict& output : judge(op, call, wrong, as_source(outputs)).outputs) {
        if (formulas.contains(output.name)) CHECK_MESSAGE(!output.mismatch.fails(), output.name);
      }
    }
  }
}

TEST_CASE("an op without a formula is not taken to be exact") {
  Op op = find_op("relu");
  op.formula = nullptr;
  const OpCall call = read_call(op, as_source({{"x", ones({1})}}), {});
  CHECK_THROWS_WITH((void)judge(op, call, run_op(op, call), as_source({{"out", ones({1})}})),
                    doctest::Contains("no formula"));
}

TEST_CASE("attention keeps a bound when rounding moves its scores by more than 1") {
  NamedTensors inputs;
  NamedTensors wide;
  for (const std::string name : {"q", "k", "v"}) {
    inputs[name] = cast(normal({1, 16, 2, 32}, {.name = name}), DType::bf16);
    wide[name] = cast(inputs[name], DType::f32);
  }
  for (const bool causal : {false, true}) {
    CAPTURE(causal);
    const OpSettings steep{.scale = 200,
                           .causality = causal ? Causality::bottom_right : Causality::none};
    const Tensor right = out_of("attention", wide, steep);
    CHECK(passes("attention", inputs, {{"out", right * (1 + 0x1p-10)}}, steep));
    CHECK(!passes("attention", inputs, {{"out", right + 1}}, steep));
  }
}

TEST_CASE("a layer norm keeps a bound on a row that is nearly constant") {
  const NamedTensors x{{"x", full({1, 4096}, 1000.1)}};
  // What a mean that is one ulp low leads to.
  CHECK(passes("layer_norm", x, {{"out", full({1, 4096}, 0x1p-14 / std::sqrt(layer_norm_eps))}}));
  CHECK(!passes("layer_norm", x, {{"out", full({1, 4096}, 100)}}));
}

TEST_CASE("a kernel's result is judged in its own dtype, if that is the coarser") {
  const Tensor x = Tensor({3}, {0.1, 0.7, 1e5});
  const NamedTensors mixed{{"a", reshape(x, {3, 1})}, {"b", ones({1, 1}, DType::bf16)}};
  CHECK(passes("matmul", mixed, {{"out", cast(mixed.at("a"), DType::bf16)}}));
  CHECK(!passes("matmul", mixed, {{"out", cast(mixed.at("a") * 1.02, DType::bf16)}}));
  CHECK(passes("sum", {{"x", full({2}, 6e4, DType::f16)}},
               {{"out", full({}, HUGE_VAL, DType::f16)}}));

  const NamedTensors words{{"x", Tensor({1, 1}, {-1.0}, DType::i32)}};
  CHECK(passes("broadcast", words, {{"out", Tensor({1}, {-1.0}, DType::i64)}}));
  CHECK(!passes("broadcast", words, {{"out", Tensor({1}, {0x1p32 - 1}, DType::i64)}}));
}

TEST_CASE("a smoothed loss's gradient may use a sum of the targets that is not quite 1") {
  // The softmax is the target, so the gradient is nothing but rounding.
  constexpr int classes = 5000;
  const NamedTensors inputs{
      {"logits", zeros({1, classes})}, {"labels", zeros({1}, DType::i64)}, {"out.grad", ones({1})}};
  const auto with_sum = [&](double total) {
    const OpBench bench("cross_entropy", inputs, {.label_smoothing = 1});
    return bench.judged({{"logits.grad", full({1, classes}, (total - 1) / classes)}}).status() !=
           Status::fail;
  };
  float in_order = 0;
  for (int i = 0; i < classes; ++i) in_order += 1.0F / classes;
  CHECK(std::abs(in_order - 1) > 1e-5);
  CHECK(with_sum(in_order));
  CHECK(!with_sum(1 + 5e-4));
}

TEST_CASE("a long product of positive terms may come out as low as tensor cores leave it") {
  constexpr std::int64_t terms = 1 << 16;
  const NamedTensors inputs{{"a", ones({1, terms})}, {"b", full({terms, 1}, 1.0 / terms)}};
  CHECK(passes("matmul", inputs, {{"out", full({1, 1}, 1 - 4e-4)}}));  // As measured on an H200.
  CHECK(!passes("matmul", inputs, {{"out", full({1, 1}, 1 - 2e-3)}}));
}

TEST_CASE("--ranks grants a product whose parts were rounded, wherever it was cut") {
  const Tensor a = cast(normal({64, 300}, {.name = "a"}), DType::bf16);
  const Tensor b = cast(normal({300, 64}, {.name = "b"}), DType::bf16);
  const auto in_parts = [&](std::int64_t size, DType accumulator) {
    Tensor total = zeros({64, 64}, accumulator);
    for (std::int64_t k = 0; k < 300; k += size) {
      const Range part{k, k + size};
      total = total + cast(matmul(slice(a, 1, part), slice(b, 0, part)), accumulator);
    }
    return NamedTensors{{"out", cast(total, DType::bf16)}};
  };
  const NamedTensors inputs{{"a", a}, {"b", b}};
  CHECK(!passes("matmul", inputs, in_parts(60, DType::f32)));
  CHECK(passes("matmul", inputs, in_parts(60, DType::f32), {.ranks = 2}));
  CHECK(!passes("matmul", inputs, in_parts(2, DType::bf16), {.ranks = 2}));
}

TEST_CASE("softmax's gradient may store p times dy, as PyTorch's CUDA kernel does") {
  const Tensor x = cast(normal({1, 20000}, {.name = "x"}), DType::f16);
  const Tensor dy = cast(normal(x.shape(), {.name = "dy"}) / 8, DType::f16);
  const Tensor p = out_of("softmax", {{"x", x}});
  const Tensor weighted = cast(p * dy, DType::f32);
  const Tensor dx = weighted - cast(p, DType::f32) * unsqueeze(sum(weighted, -1), -1);
  CHECK(passes("softmax", {{"x", x}, {"out.grad", dy}}, {{"x.grad", cast(dx, DType::f16)}}));
}

}  // namespace
}  // namespace goldshard::test
