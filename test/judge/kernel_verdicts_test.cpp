// Faults that kernels other than attention have had, each beside correct kernels on the same
// inputs.

#include <goldshard/nn/attention.hpp>

#include "judge/op_verdicts.hpp"
#include "support/op_inputs.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

constexpr DType bf16 = DType::bf16;

TEST_CASE("a variance from the mean of squares fails where the mean is large") {
  constexpr double width = 16384;
  const Tensor x = 1000 + 0.1 * noise({8, 16384}, "x");
  const OpBench bench("layer_norm", {{"x", x}});
  const Tensor centre = running_row_sums(x) / width;
  const auto with = [&](const Tensor& variance) { return (x - centre) / sqrt(variance + 1e-5); };
  CHECK(bench.verdict(with(running_row_sums((x - centre) * (x - centre)) / width)) == "pass");
  CHECK(bench.verdict(with(maximum(running_row_sums(x * x) / width - centre * centre, 0))) !=
        "pass");
}

TEST_CASE("an embedding's gradient that stalls in bf16 fails") {
  const Tensor ids = random_integers({4096}, 4, {});
  const Tensor dy = noise({4096, 32}, "dy", bf16) + 1;
  const Tensor weight = noise({4, 32}, "weight", bf16);
  const OpBench bench("embedding", {{"weight", weight}, {"ids", ids}, {"out.grad", dy}});
  const auto added_in = [&](DType accumulator) {
    const Tensor total = running_sum(4096, accumulator, [&](std::int64_t i) {
      return select(equal(unsqueeze(arange(4), 1), slice(ids, 0, {i, i + 1})),
                    slice(dy, 0, {i, i + 1}), 0);
    });
    return NamedTensors{{"out", take(weight, 0, ids)}, {"weight.grad", cast(total, bf16)}};
  };
  CHECK(bench.verdict(added_in(DType::f32)) == "pass");
  CHECK(bench.verdict(added_in(bf16)) == "narrow-accumulator");
}

TEST_CASE("a product in TF32 does not pass for one in f32") {
  const Tensor a = noise({16, 8192}, "a");
  const Tensor b = noise({8192, 16}, "b");
  const OpBench bench("matmul", {{"a", a}, {"b", b}});
  CHECK(bench.verdict(running_sum(8192, DType::f32, [&](std::int64_t k) {
    return slice(a, 1, {k, k + 1}) * slice(b, 0, {k, k + 1});
  })) == "pass");
  CHECK(bench.verdict(matmul(cut(a, 13, 1 << 12), cut(b, 13, 1 << 12))) == "tf32");
  CHECK(bench.verdict(matmul(cut(a, 13), cut(b, 13))) == "tf32");
  CHECK(bench.verdict(matmul(wide(cast(a, bf16)), wide(cast(b, bf16)))) == "narrow-operands");
}

TEST_CASE("a large term of a product may absorb tiny ones, and no more is granted") {
  // As in the gradient of a confident softmax: 1, many terms below half its last place, and -1.
  constexpr std::int64_t count = 4096;
  const Tensor place = arange(count);
  const Tensor tiny = 0x1p-24 * (0.5 + 0.49 * uniform({8, count}, {}));
  const Tensor a = select(equal(place, 0), 1, select(equal(place, count - 1), -1, tiny));
  const Tensor b = ones({count, 1});
  const OpBench bench("matmul", {{"a", a}, {"b", b}});
  const Tensor in_order = running_row_sums(a);
  CHECK(same_bits(in_order, zeros({8, 1})));
  // Zeros are right here, so no result can pass.
  CHECK(bench.verdict(in_order) == "inconclusive");
  CHECK(bench.verdict(matmul(a, b)) == "inconclusive");
  CHECK(bench.judged({{"out", matmul(a, b) - 1.3 * count * 0x1p-24}}).status() == Status::fail);

  // One term alone absorbs nothing.
  const Tensor alone = cast(equal(unsqueeze(place, 0), 0), DType::f32);
  CHECK_FALSE(passes("matmul", {{"a", alone}, {"b", b}}, {{"out", ones({1, 1}) - 2e-4}}));
}

TEST_CASE("a batch of products, with one b or one for each") {
  const Tensor a = noise({2, 3, 4, 200}, "a", bf16);
  const Tensor dy = noise({2, 3, 4, 5}, "dy", bf16);
  for (const Shape& shape : {Shape{200, 5}, Shape{2, 3, 200, 5}}) {
    const Tensor b = noise(shape, "b", bf16);
    const OpBench bench("matmul", {{"a", a}, {"b", b}, {"out.grad", dy}});
    const Tensor each = broadcast_to(b, {2, 3, 200, 5});
    const Tensor db = matmul(wide(transpose(a)), wide(dy));
    CHECK(bench.verdict({{"out", matmul(a, each)},
                         {"a.grad", matmul(dy, transpose(each))},
                         {"b.grad", cast(shape.size() == 2 ? sum(sum(db, 0), 0) : db, bf16)}}) ==
          "pass");
    CHECK(bench.verdict(running_sum(200, bf16, [&](std::int64_t k) {
      return wide(slice(a, -1, {k, k + 1})) * wide(slice(each, -2, {k, k + 1}));
    })) == "narrow-accumulator");
  }
}

TEST_CASE("a norm may round every step, but may not cut its result off") {
  const Tensor x = cast(noise({512, 256}, "x") * exp(noise({512, 1}, "scale")), bf16);
  const Tensor weight = cast(0.5 + uniform({256}, {}), bf16);
  const OpBench bench("rms_norm", {{"x", x}, {"weight", weight}});
  const Tensor fused = plain_rms_norm(wide(x), wide(weight), 1e-6);
  CHECK(bench.verdict(plain_rms_norm(x, weight, 1e-6)) == "pass");
  CHECK(bench.verdict(cast(fused, bf16)) == "pass");
  CHECK(bench.verdict(cast(cut(fused, 16), bf16)) == "truncation");
}

TEST_CASE("a wrong epsilon is named with its value, and is told from a factor") {
  const Tensor x = cast(0.003 * noise({16, 256}, "x"), bf16);
  const OpBench bench("rms_norm", {{"x", x}}, {.eps = 1e-5});
  const auto with = [&](double eps) { return cast(plain_rms_norm(wide(x), ones({}), eps), bf16); };
  CHECK(bench.verdict(with(1e-5)) == "pass");
  CHECK(bench.verdict(with(1e-5) * 2) == "scaled");
  const Diagnosis found = bench.judged({{"out", with(1e-6)}}).outputs[0].diagnosis.value();
  CHECK(found.cause == "epsilon");
  CHECK(found.explanation.find("is 1e-06") != std::string::npos);
}

TEST_CASE("a loss may store its log-probabilities in bf16, but not their running sum") {
  const Tensor logits = cast(2 * noise({16, 8192}, "logits"), bf16);
  const Tensor labels = random_integers({16}, 8192, {});
  const OpBench bench("cross_entropy",
                      {{"logits", logits}, {"labels", labels}, {"out.grad", ones({16})}});
  const Tensor z = wide(logits) - unsqueeze(max(wide(logits), -1), -1);
  const Tensor is_label = cast(equal(arange(8192), unsqueeze(labels, 1)), DType::f32);
  const auto kernel = [&](DType accumulator, DType stored) {
    const Tensor logs = wide(cast(z - log(wide(running_row_sums(exp(z), accumulator))), stored));
    return NamedTensors{{"out", -sum(logs * is_label, -1)},
                        {"logits.grad", cast(exp(logs) - is_label, bf16)}};
  };
  CHECK(bench.verdict(kernel(DType::f32, DType::f32)) == "pass");
  CHECK(bench.verdict(kernel(DType::f32, bf16)) == "pass");
  CHECK(bench.verdict(kernel(bf16, bf16)) == "narrow-accumulator");
}

TEST_CASE("swiglu may round every step, and its inputs may not change places") {
  for (const DType dtype : {DType::f32, DType::f16, bf16}) {
    const Tensor gate = noise({8, 200}, "gate", dtype) * 6;
    const Tensor up = noise({8, 200}, "up", dtype);
    const Tensor dy = noise({8, 200}, "dy", dtype);
    const OpBench bench("swiglu", {{"gate", gate}, {"up", up}, {"out.grad", dy}});
    const Tensor s = 1 / (1 + exp(-gate));
    CHECK(bench.verdict({{"out", gate * s * up},
                         {"gate.grad", dy * up * s + dy * up * gate * (s * (1 - s))},
                         {"up.grad", gate * s * dy}}) == "pass");
    CHECK(bench.verdict(cast(wide(gate * s * up) * 1.02, dtype)) == "scaled");
    CHECK(bench.verdict(up / (1 + exp(-up)) * gate) == "permuted");
    const Tensor by_tanh = 0.5 * tanh(wide(gate) / 2) + 0.5;
    CHECK(bench.verdict(cast(wide(gate) * by_tanh * wide(up), dtype)) == "pass");
    CHECK(bench.verdict(out_of("gelu", {{"x", gate}}) * up) == "other-activation");
  }
}

TEST_CASE("the other GELU fails even in bf16, where it is within the allowance") {
  const NamedTensors x{{"x", noise({4000}, "x", bf16)}};
  CHECK(OpBench("gelu", x).verdict(out_of("gelu_tanh", x)) == "other-activation");
  CHECK(OpBench("gelu_tanh", x).verdict(out_of("gelu", x)) == "other-activation");
}

TEST_CASE("rotary frequencies in 16 bits are named") {
  const Tensor x = noise({1, 8, 2, 32}, "x", bf16);
  const OpBench bench("rotary", {{"x", x}}, {.position = 4000});
  const auto with = [&](DType dtype) {
    return rotary(constant(x), wide(cast(rotary_frequencies(32), dtype)), {4000}).value();
  };
  CHECK(bench.verdict(with(DType::f32)) == "pass");
  CHECK(bench.verdict(with(bf16)) == "rotary-precision");
  CHECK(bench.verdict(with(DType::f16)) == "rotary-precision");
}

TEST_CASE("rotary with either pairs passes its own, and names the other") {
  const Tensor x = noise({2, 9, 2, 10}, "x", bf16);
  const Tensor table = rotary_frequencies(6, 10);
  const Tensor angles = reshape(arange(9, DType::f32), {9, 1, 1}) * table;
  // Features `first` and `second` make the pairs, and the last four stay.
  const auto turned = [&](const Tensor& first, const Tensor& second) {
    const Tensor a = take(x, 3, first);
    const Tensor b = take(x, 3, second);
    const Tensor c = cast(cos(angles), bf16);
    const Tensor s = cast(sin(angles), bf16);
    const Tensor places = concatenate({first, second, arange({6, 10})}, 0);
    return take(concatenate({a * c - b * s, b * c + a * s, slice(x, 3, {6, 10})}, 3), 3,
                argmax(cast(equal(unsqueeze(arange(10), 1), places), DType::i32), 1));
  };
  const Tensor halves = turned(arange(3), arange(3) + 3);
  const Tensor neighbours = turned(2 * arange(3), 2 * arange(3) + 1);
  const NamedTensors inputs{{"x", x}, {"frequencies", table}};
  const OpBench plain("rotary", inputs);
  const OpBench interleaved("rotary", inputs, {.pairs = RotaryPairs::interleaved});
  CHECK(plain.verdict(halves) == "pass");
  CHECK(plain.verdict(neighbours) == "rotary-pairs");
  CHECK(interleaved.verdict(neighbours) == "pass");
  CHECK(interleaved.verdict(halves) == "rotary-pairs");
}

TEST_CASE("the resolution of every op is the least factor that fails") {
  for (const Op& op : ordinary_ops()) {
    if (op.is_exact()) continue;
    const OpBench bench(op.name, inputs_for(op, DType::f32));
    for (const OutputVerdict& output : bench.judged(bench.ours()).outputs) {
      const double resolution = output.mismatch.resolution;
      if (resolution < 0x1p-22) continue;  // Our own rounding would decide.
      INFO(op.name, ": ", output.name, " at ", resolution);
      const auto off_by = [&](double share) {
        return bench.verdict(
            {{output.name, cast(bench.ours().at(output.name), DType::f64) * (1 + share)}});
      };
      CHECK(off_by(resolution / 2) == "pass");
      CHECK(off_by(resolution * 1.5) != "pass");
    }
  }
}

TEST_CASE("a result that is rightly infinite in one place still gets its cause") {
  const Tensor x = select(equal(arange(4096), 7), HUGE_VAL, noise({4096}, "x", DType::bf16));
  const OpBench bench("exp", {{"x", x}});
  CHECK(bench.verdict(cast(wide(bench.ours().at("out")) * 1.02, DType::bf16)) == "scaled");
}

}  // namespace
}  // namespace goldshard::test
