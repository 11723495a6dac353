#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <goldshard/goldshard.hpp>

#include "core/parallel_for.hpp"
#include "judge/statistics/narrow.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("evaluate_op rounds the exact sum once, to the dtype that an option names") {
  const NamedTensors inputs{{"a", Tensor({1, 3}, {256, 1, 0.25}, DType::bf16)},
                            {"b", ones({3, 1}, DType::bf16)}};
  CHECK(same_bits(evaluate_op("matmul", inputs).at("out"), Tensor({1, 1}, {258}, DType::bf16)));
  CHECK(
      same_bits(evaluate_op("matmul", inputs, {{"out_dtype", DType::f32}, {"ranks", 3}}).at("out"),
                Tensor({1, 1}, {257.25})));
}

TEST_CASE("a verdict says which result failed and why, in fields and in words") {
  const NamedTensors inputs{{"x", normal({16, 64}, {.seed = 1})},
                            {"out.grad", normal({16, 64}, {.seed = 2})}};
  NamedTensors results = evaluate_op("softmax", inputs);
  CHECK(judge("softmax", inputs, results));

  results["x.grad"] = results["x.grad"] * 2;
  const Verdict verdict = judge("softmax", inputs, results);
  CHECK_FALSE(verdict);
  REQUIRE(verdict.tensors.size() == 2);
  CHECK(verdict.tensors[0].passed);
  CHECK(verdict.tensors[0].resolution < 1e-4);
  CHECK(verdict.tensors[1].cause == "scaled");
  CHECK(doctest::toString(verdict) == verdict.report.c_str());
  CHECK(verdict.report.find("does not explain x.grad (scaled)") != std::string::npos);
}

TEST_CASE("a bias that is added after an exact product is not taken for TF32") {
  const auto few_digits = [](const Shape& shape, std::uint64_t seed) {
    return cast(cast(normal(shape, {.seed = seed}), DType::bf16), DType::f32);
  };
  const Tensor a = few_digits({130, 8}, 1);
  const Tensor b = few_digits({8, 130}, 2);
  const Tensor bias = few_digits({130}, 3);
  CHECK(judge("matmul", {{"a", a}, {"b", b}, {"bias", bias}}, {{"out", matmul(a, b) + bias}}));
}

TEST_CASE("a slip in a name is refused, and not ignored") {
  const Tensor x = ones({2, 4});
  const NamedTensors out{{"out", x}};
  CHECK_REFUSES(judge("rms_norm", {{"x", x}, {"weigth", x}}, out), "no input \"weigth\"");
  CHECK_REFUSES(judge("rms_norm", {}, out), "no tensor \"x\"");
  CHECK_REFUSES(judge("rms_norm", {{"x", x}}, {{"y", x}}), "holds no result");
  CHECK_REFUSES(judge("rms_norm", {{"x", x}}, out, {{"epsilon", 1}}), "does not take --epsilon");
  CHECK_REFUSES(judge("rms_norm", {{"x", x}}, out, {{"eps", -1}}), "--eps needs");
}

TEST_CASE("an interruption ends the work, and leaves the threads usable") {
  const ScopedOpThreads threads(3);
  const Tensor x = ones({1 << 20});
  {
    const Interruptible interrupted([] { throw Error("stop"); });
    const ScopedOpThreads alone(1);
    CHECK_THROWS_WITH((void)(x + x), "stop");
  }
  CHECK(sum(x + x).item() == 1 << 21);
}

TEST_CASE("the child of a fork computes, and exits") {
  const ScopedOpThreads threads(3);
  const Tensor x = ones({1 << 20}) + 1;
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(sum(x + x).item() == 1 << 22 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

TEST_CASE("a narrow accumulator's product gives one matrix to every batch") {
  const Tensor a = reshape(arange(12, DType::f32), {3, 2, 2});
  const Tensor b({2, 1}, {1, 2});
  CHECK(same_bits(NarrowAccumulator{DType::bf16}.matmul(a, b),
                  Tensor({3, 2, 1}, {2, 8, 14, 20, 26, 32})));
}

}  // namespace
}  // namespace goldshard::test
