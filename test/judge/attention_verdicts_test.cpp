// Faults that attention kernels have had, each beside correct kernels on the same inputs.

#include <cmath>

#include "judge/op_verdicts.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

constexpr DType bf16 = DType::bf16;
const OpSettings unmasked{.causality = Causality::none};

void check_correct(const OpBench& bench, const PlainAttention& right) {
  CHECK(bench.verdict(right.eager()) == "pass");
  CHECK(bench.verdict(right.fused()) == "pass");
}

TEST_CASE("one query on 65,536 keys: zeros fail, and so does a lost sixteenth of the keys") {
  const PlainAttention right(bf16, 1, 1 << 16, 16);
  const OpBench bench("attention", right.inputs());
  check_correct(bench, right);
  CHECK(bench.verdict(right.eager() * 0) == "zeroed");
  CHECK(bench.verdict(right.seeing(less(right.ages(), 15 << 12)).fused()) == "lost-keys");
}

TEST_CASE("on 8,192 keys, a gradient fails if it is zero or 2% too large") {
  const PlainAttention right(bf16, 8, 8192, 32);
  const Tensor dy = noise({8, 32}, "dy", bf16);
  const OpBench bench("attention", right.inputs({{"out.grad", PlainAttention::as_head(dy)}}),
                      unmasked);
  NamedTensors kernel = right.eager_gradients(dy);
  CHECK(bench.verdict(kernel) == "pass");
  CHECK(bench.verdict({{"q.grad", kernel.at("q.grad") * 0}}) == "zeroed");
  kernel["out"] = right.eager();
  for (auto& [name, x] : kernel) x = cast(wide(x) * 1.02, bf16);
  for (const OutputVerdict& output : bench.judged(kernel).outputs) {
    CHECK_MESSAGE(output.mismatch.fails(), output.name);
    CHECK(output.mismatch.resolution < 0.02);
  }
}

TEST_CASE("a gradient that is wrong only in the later rows fails") {
  const PlainAttention all(bf16, 256, 256, 16);
  const Tensor dy = noise({256, 16}, "dy", bf16);
  const OpBench bench("attention", all.inputs({{"out.grad", PlainAttention::as_head(dy)}}));
  const Tensor dq = all.seeing(greater_equal(all.ages(), 0)).eager_gradients(dy).at("q.grad");
  const Tensor is_late = reshape(greater(arange(256), 127), {1, -1, 1, 1});
  CHECK(bench.verdict({{"q.grad", dq}}) == "pass");
  CHECK(bench.verdict({{"q.grad", select(is_late, dq * 1.03, dq)}}) != "pass");
}

TEST_CASE("where every score is near -80,000 and every value near 8, zeros fail") {
  PlainAttention right(bf16, 8, 64);
  right.q = right.q + 100;
  right.k = right.k - 100;
  right.v = right.v / 8 + 8;
  const OpBench bench("attention", right.inputs(), unmasked);
  check_correct(bench, right);
  CHECK(bench.verdict(right.eager() * 0) != "pass");
}

TEST_CASE("weighted values that are added up in f16 fail") {
  const PlainAttention right(DType::f16, 4, 8192, 16);
  const OpBench bench("attention", right.inputs(), unmasked);
  check_correct(bench, right);
  CHECK(bench.verdict(right.fused(1)) == "pass");
  CHECK(bench.verdict(right.fused(1, DType::f16)) == "narrow-accumulator");
}

TEST_CASE("in f16, a scale that is a power of two may make the scores' gradient underflow") {
  PlainAttention right(DType::f16, 1, 300);
  right.q = right.q * 4;
  const Tensor dy = noise({1, 64}, "dy", DType::f16);
  const OpBench bench("attention", right.inputs({{"out.grad", PlainAttention::as_head(dy)}}));
  const Tensor dk = right.eager_gradients(dy).at("k.grad");
  CHECK(bench.verdict({{"k.grad", dk}}) == "pass");
  CHECK(bench.verdict({{"k.grad", select(less(abs(dk), 0x1p-18), 0, dk)}}) != "pass");
}

TEST_CASE("packed documents, as cu_seqlens or as a mask of either kind") {
  const PlainAttention all(bf16, 64, 64);
  const Tensor document =
      cast(greater(arange(64), 4), DType::i64) + cast(greater(arange(64), 44), DType::i64);
  const Tensor same = equal(unsqueeze(document, 1), document);
  const Tensor causal = greater_equal(all.ages(), 0);
  for (const NamedTensors& given :
       {NamedTensors{{"cu_seqlens", Tensor({4}, {0, 5, 45, 64}, DType::i32)}},
        NamedTensors{{"mask", same}}, NamedTensors{{"mask", select(same, zeros({}), -HUGE_VAL)}}}) {
    const OpBench bench("attention", all.inputs(given));
    check_correct(bench, all.seeing(logical_and(causal, same)));
    CHECK(bench.verdict(all.seeing(causal).fused()) == "attention-mask");
  }
}

TEST_CASE("a row that a huge float mask hides leaves a sharp verdict, or says that it does not") {
  const PlainAttention all(bf16, 32, 32, 16);
  const Tensor is_padding = unsqueeze(less(arange(32), 4), 1);
  const Tensor mask = cast(select(is_padding, full({1, 32}, -3e38), 0), bf16);
  const Tensor dy = noise({32, 16}, "dy", bf16);
  for (const bool is_ignored : {true, false}) {
    const Tensor upstream = PlainAttention::as_head(is_ignored ? select(is_padding, 0, dy) : dy);
    const OpBench bench("attention", all.inputs({{"mask", mask}, {"out.grad", upstream}}),
                        unmasked);
    CHECK(bench.verdict(bench.ours()) == (is_ignored ? "pass" : "inconclusive"));
    for (const char* name : {"k.grad", "v.grad"}) {
      const Tensor wrong = bench.ours().at(name) * 1.25;
      const Mismatch found = bench.judged({{name, wrong}}).outputs.at(0).mismatch;
      CHECK_MESSAGE((is_ignored ? found.fails() : found.shows_nothing()), name, found.resolution);
    }
  }
}

TEST_CASE("a window or a causal mask that is off by one is named") {
  const PlainAttention all(bf16, 48, 48);
  const auto seeing = [&](double youngest, double keys) {
    return all.seeing(logical_and(greater_equal(all.ages(), youngest), less(all.ages(), keys)));
  };
  const OpBench bench("attention", all.inputs(), {.window = 8});
  check_correct(bench, seeing(0, 8));
  CHECK(bench.verdict(seeing(0, 9).fused()) == "attention-mask");
  CHECK(bench.verdict(seeing(0, 7).fused()) == "attention-mask");
  CHECK(OpBench("attention", all.inputs()).verdict(seeing(-1, 48).fused()) == "attention-mask");
}

TEST_CASE("large scores overflow unless their maximum is subtracted") {
  PlainAttention right(DType::f32, 32, 32);
  right.q = right.q * 40;
  const OpBench bench("attention", right.inputs(), unmasked);
  check_correct(bench, right);
  const Tensor e = exp(right.scores(DType::f32));
  CHECK(bench.verdict(PlainAttention::as_head(matmul(e / row_sums(e), right.v))) == "non-finite");
}

TEST_CASE("with more queries than keys, those without a key give zeros") {
  const PlainAttention all(DType::f32, 6, 4, 8);
  const Tensor keyless = reshape(less(arange(6), 2), {1, -1, 1, 1});
  const Tensor last = select(keyless, 0, all.seeing(greater_equal(all.ages(), 0)).eager());
  const Tensor first = all.seeing(greater_equal(all.ages(), -2)).eager();
  CHECK(OpBench("attention", all.inputs()).verdict(last) == "pass");
  const OpBench top_left("attention", all.inputs(), {.causality = Causality::top_left});
  CHECK(top_left.verdict(first) == "pass");
  CHECK(top_left.verdict(last) == "attention-mask");
}

TEST_CASE("without any key, a result other than zeros fails") {
  const OpBench bench(
      "attention",
      {{"q", ones({1, 2, 1, 4})}, {"k", ones({1, 0, 1, 4})}, {"v", ones({1, 0, 1, 4})}}, unmasked);
  CHECK(bench.verdict(zeros({1, 2, 1, 4})) == "pass");
  CHECK(bench.verdict(ones({1, 2, 1, 4})) != "pass");
}

// What a kernel gives that knows no sinks, and then scales each row by sigmoid(lse - sink).
NamedTensors with_sink(const PlainAttention& plain, double sink) {
  const Tensor total = row_sums(exp(plain.scores(DType::f32)));
  const Tensor kept = cast(total / (total + std::exp(sink)), plain.q.dtype());
  return {{"out", plain.fused() * PlainAttention::as_head(kept)},
          {"lse", reshape(log(total + std::exp(sink)), {1, 1, -1})}};
}

TEST_CASE("a sink counts once in each row and in its lse, and is not scaled") {
  for (const DType dtype : {DType::f32, DType::f16, bf16}) {
    CAPTURE(to_string(dtype));
    PlainAttention all(dtype, 48, 48, 32);
    all.v = noise({48, 20}, "v", dtype);
    const PlainAttention plain = all.seeing(greater_equal(all.ages(), 0));
    const OpBench bench("attention", plain.inputs({{"sinks", full({1}, 2.5, dtype)}}));
    CHECK(bench.verdict(with_sink(plain, 2.5)) == "pass");
    CHECK(bench.verdict({{"lse", with_sink(plain, -HUGE_VAL).at("lse")}}) != "pass");
    for (const auto& [sink, words] : {std::pair{-HUGE_VAL, "left out"},
                                      {2.5 + std::log(2.0), "counts 2 times"},
                                      {2.5 + std::log(8.0), "counts 8 times"},
                                      {2.5 * plain.scale(), "scaled like the scores"},
                                      {2.5 * std::log(2.0), "log2(e)"}})
      CHECK(bench.names({{"out", with_sink(plain, sink).at("out")}}, "attention-sink", words));
  }
}

TEST_CASE("values of another width leave the scale alone, and the other mistakes are still named") {
  PlainAttention right(bf16, 16, 256, 48);
  right.v = noise({256, 32}, "v", bf16);
  const Tensor dy = noise({16, 32}, "dy", bf16);
  const OpBench bench("attention", right.inputs({{"out.grad", PlainAttention::as_head(dy)}}),
                      unmasked);
  check_correct(bench, right);
  CHECK(bench.verdict(right.eager_gradients(dy)) == "pass");
  CHECK(bench.verdict(right.seeing(less(arange(256), 192)).fused()) == "lost-keys");
  PlainAttention wrong = right;
  wrong.q = wide(right.q) * std::sqrt(48.0 / 32);
  CHECK(
      bench.names({{"out", cast(wrong.fused(), bf16)}}, "attention-scale", "width of the values"));
}

TEST_CASE("ranks, the order of axes and the sinks' dtype change no bit of attention with sinks") {
  NamedTensors inputs{{"q", noise({3, 5, 4, 8}, "q")},
                      {"k", noise({3, 7, 2, 8}, "k")},
                      {"v", noise({3, 7, 2, 6}, "v")},
                      {"sinks", noise({4}, "sinks", bf16)},
                      {"out.grad", noise({3, 5, 4, 6}, "dy")}};
  const NamedTensors dense = OpBench("attention", inputs).ours();
  REQUIRE(dense.contains("sinks.grad"));
  const auto swapped = [](const Tensor& x) { return x.ndim() == 4 ? transpose(x, 1, 2) : x; };
  for (auto& [name, x] : inputs) x = wide(swapped(x));
  for (const int ranks : {2, 4}) {
    const OpBench split("attention", inputs, {.ranks = ranks, .heads_first = true});
    for (const auto& [name, x] : dense)
      CHECK(same_bits(cast(swapped(split.ours().at(name)), x.dtype()), x));
  }
}

TEST_CASE("a soft cap, a float mask, lse and the other order of axes") {
  const PlainAttention plain(DType::f32, 5, 7, 8);
  const Tensor bias = noise({5, 7}, "bias");
  NamedTensors inputs = plain.inputs();
  for (auto& [name, x] : inputs) x = transpose(x, 1, 2);
  inputs["mask"] = bias;
  const auto kernel = [&](const Tensor& scores) {
    const Tensor e = exp(scores + bias);
    return NamedTensors{{"out", reshape(matmul(e / row_sums(e), plain.v), {1, 1, 5, 8})},
                        {"lse", reshape(log(row_sums(e)), {1, 1, 5})}};
  };
  const OpBench bench("attention", inputs,
                      {.causality = Causality::none, .softcap = 2, .heads_first = true});
  const NamedTensors right = kernel(2 * tanh(plain.scores(DType::f32) / 2));
  CHECK(bench.verdict(right) == "pass");
  CHECK(bench.verdict({{"lse", right.at("lse") + 1e-4}}) != "pass");
  CHECK(bench.verdict(kernel(plain.scores(DType::f32)).at("out")) == "missing-cap");
}

}  // namespace
}  // namespace goldshard::test
