// `judge` passes only what it has been shown, and says only what holds.

#include <cmath>
#include <limits>

#include "judge/statistics/narrow.hpp"
#include "judge/verdicts.hpp"

namespace goldshard::test {
namespace {

Tensor random(const Shape& shape, std::uint64_t seed, DType dtype = DType::f32) {
  return cast(normal(shape, {.seed = seed}), dtype);
}

bool says(const Verdict& verdict, const std::string& words) {
  return verdict.report.find(words) != std::string::npos;
}

TEST_CASE("a verdict that nobody has given is not true") {
  CHECK_FALSE(static_cast<bool>(Verdict()));
}

TEST_CASE("where zeros would pass, nothing does") {
  const Shape shape{1, 16, 2, 8};
  const Tensor mask = select(less(unsqueeze(arange(16), 1), 3),
                             std::numeric_limits<float>::lowest(), zeros({16, 16}));
  const NamedTensors inputs{{"q", random(shape, 1)},
                            {"k", random(shape, 2)},
                            {"v", random(shape, 3)},
                            {"mask", mask},
                            {"out.grad", random(shape, 4)}};
  NamedTensors results = evaluate_op("attention", inputs, {{"mask", "none"}});
  results["v.grad"] = zeros(shape);
  const Verdict verdict = judge("attention", inputs, results, {{"mask", "none"}});
  CHECK(cause_of(verdict) == "inconclusive");
  CHECK(says(verdict, "To show more"));

  for (const Tensor& x : {zeros({0, 8}), full({4, 8}, std::nan(""))})
    CHECK(cause_of(judge("rms_norm", {{"x", x}}, {{"out", x}})) == "inconclusive");
  const Tensor far = random({4, 64}, 1) + 1e7;
  CHECK(cause_of(judge("layer_norm", {{"x", far}, {"out.grad", far - 1e7}}, {{"out", far * 0}})) !=
        "pass");
}

TEST_CASE("a result that is itself zero to rounding does not count") {
  const Tensor x = random({64, 32}, 1);
  const auto own_results = [](const char* op, const NamedTensors& inputs) {
    return cause_of(judge(op, inputs, evaluate_op(op, inputs)));
  };
  CHECK(own_results("softmax", {{"x", x}, {"out.grad", ones(x.shape())}}) == "pass");
  CHECK(own_results("matmul", {{"a", x},
                               {"b", random({32, 32}, 2)},
                               {"bias", ones({32})},
                               {"out.grad", x - mean(x, 0)}}) == "pass");
  const Tensor one = reshape(x, {1, 1, 64, 32});
  CHECK(own_results("attention", {{"q", one}, {"k", one}, {"v", one}, {"out.grad", one}}) ==
        "pass");
  CHECK(own_results("sum", {{"x", transpose(x - mean(x, 0))}}) == "inconclusive");
}

TEST_CASE("a result that is handed over is judged or refused") {
  const Tensor x = random({8, 64}, 1);
  const Tensor out = evaluate_op("rms_norm", {{"x", x}}).at("out");
  for (const char* name : {"x.grad", "dx", "rstd"})
    CHECK_THROWS_AS((void)judge("rms_norm", {{"x", x}}, {{"out", out}, {name, zeros({512})}}),
                    InputError);

  CHECK(cause_of(judge("rms_norm", {{"x", x}}, {{"out", out}, {"x", x}})) == "pass");
  const NamedTensors in_place{{"out", out}, {"x", out}};
  CHECK(cause_of(judge("rms_norm", {{"x", x}}, in_place)) == "overwrite");
  CHECK(judge("rms_norm", {{"x", x}}, in_place, {{"allow", "overwrite"}}));
}

TEST_CASE("a result may be as narrow as the inputs, unless more was asked for") {
  const Tensor a = random({8, 64}, 1, DType::bf16);
  const NamedTensors narrow{{"a", a}, {"b", transpose(a)}};
  const NamedTensors out = evaluate_op("matmul", narrow);
  CHECK(judge("matmul", narrow, out));
  CHECK(cause_of(judge("matmul", narrow, out, {{"out_dtype", DType::f32}})) == "narrow-result");
  CHECK(cause_of(judge("matmul", {{"a", in_f32(a)}, {"b", in_f32(transpose(a))}}, out)) ==
        "narrow-result");
  CHECK(cause_of(judge("matmul", narrow, {{"out", cast(out.at("out"), DType::f8e5m2)}})) ==
        "narrow-result");
}

TEST_CASE("allow accepts a behaviour, whatever its order of addition, and no more") {
  const Tensor a = random({32, 2048}, 1, DType::bf16);
  const Tensor b = random({2048, 64}, 2, DType::bf16);
  const auto verdict = [&](const Tensor& out, const char* allow) {
    return judge("matmul", {{"a", a}, {"b", b}}, {{"out", cast(out, DType::bf16)}},
                 {{"allow", allow}});
  };
  for (const std::int64_t block : {1, 3, 16, 50}) {
    const Tensor out = NarrowAccumulator{DType::bf16, block}.matmul(a, b);
    CHECK(says(verdict(out, ""), "--allow narrow-accumulator"));
    CHECK(verdict(out, "narrow-accumulator"));
    CHECK(verdict(out, "tf32").status == Status::fail);
    for (const double factor : {0.0, 0.9, 1.1})
      CHECK(verdict(out * factor, "narrow-accumulator").status == Status::fail);
  }

  const NamedTensors wide{{"a", random({32, 256}, 1)}, {"b", random({256, 64}, 2)}};
  for (const NarrowOperands& narrow : NarrowOperands::likely_for(DType::f32)) {
    const Tensor out = matmul(narrow.apply(wide.at("a")), narrow.apply(wide.at("b")));
    CHECK(cause_of(judge("matmul", wide, {{"out", out}})) == narrow.cause);
    CHECK(judge("matmul", wide, {{"out", out}}, {{"allow", narrow.cause}}));
    CHECK_FALSE(judge("matmul", wide, {{"out", out * 1.005}}, {{"allow", narrow.cause}}));
    CHECK(static_cast<bool>(judge("matmul", wide, {{"out", out}}, {{"allow", "tf32"}})) ==
          (narrow.cause == std::string("tf32")));
  }
}

TEST_CASE("an allowed sum may stall, but may not vanish or turn") {
  const NamedTensors inputs{{"weight", zeros({4, 64}, DType::bf16)},
                            {"ids", random_integers({4096}, 4, {.seed = 1})},
                            {"out.grad", ones({4096, 64}, DType::bf16)}};
  for (const double total : {256, 512, 0, -256, 2048}) {
    CAPTURE(total);
    const Verdict verdict =
        judge("embedding", inputs, {{"weight.grad", full({4, 64}, total, DType::bf16)}},
              {{"allow", "narrow-accumulator"}});
    CHECK(verdict.status == (total == 256 || total == 512 ? Status::pass : Status::fail));
  }
}

TEST_CASE("a cause or advice is given only if it fits") {
  constexpr std::int64_t depth = 16384;
  const Tensor a = uniform({16, depth}, {.seed = 1});
  const Tensor b = uniform({depth, 16}, {.seed = 2});
  const Verdict lost =
      judge("matmul", {{"a", a}, {"b", b}},
            {{"out", matmul(slice(a, 1, {0, depth - 12}), slice(b, 0, {0, depth - 12}))}});
  CHECK(lost.status == Status::fail);
  CHECK_FALSE(says(lost, "tf32"));

  const Shape shape{1, 32, 2, 64};
  const NamedTensors qkv{{"q", random(shape, 1, DType::bf16)},
                         {"k", random(shape, 2, DType::bf16)},
                         {"v", random(shape, 3, DType::bf16)},
                         {"out.grad", random(shape, 4, DType::bf16)}};
  const Verdict zero = judge("attention", qkv, {{"q.grad", zeros(shape, DType::bf16)}});
  CHECK(cause_of(zero) == "zeroed");
  CHECK_FALSE(says(zero, "rank"));

  const NamedTensors narrow{{"a", random({256, 512}, 1, DType::bf16)},
                            {"b", random({512, 32}, 2, DType::bf16)}};
  const auto half = [&](Range k) {
    return matmul(slice(narrow.at("a"), 1, k), slice(narrow.at("b"), 0, k));
  };
  const Tensor halves = half({0, 256}) + half({256, 512});
  CHECK(says(judge("matmul", narrow, {{"out", halves}}), "--ranks 2"));
  const Tensor garbage =
      select(less(unsqueeze(arange(256), 1), 64), halves, random({256, 32}, 3, DType::bf16));
  CHECK_FALSE(says(judge("matmul", narrow, {{"out", garbage}}), "--"));

  const Verdict flipped =
      judge("log", {{"x", Tensor({4}, {1, 0, 2, 3})}},
            {{"out", select(equal(arange(4), 1), HUGE_VAL, log(Tensor({4}, {1, 0, 2, 3})))}});
  CHECK(says(flipped, "all within [1:2]"));
}

}  // namespace
}  // namespace goldshard::test
