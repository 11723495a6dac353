#include "judge/screen.hpp"

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "judge/op_verdicts.hpp"
#include "judge/progress.hpp"
#include "judge/statistics/narrow.hpp"
#include "support/checks.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {

namespace {

constexpr std::int64_t rows = 330;
constexpr std::int64_t width = 400;

Tensor drawn(const Shape& shape, const char* name, DType dtype) {
  return cast(noise(shape, name), dtype);
}

// `x` with one element, or one row, times a factor.
Tensor scaled(const Tensor& x, Range elements, double factor) {
  std::vector<double> values = x.to_vector();
  for (std::int64_t i = elements.begin; i < elements.end; ++i) values[i] *= factor;
  return {x.shape(), values, x.dtype()};
}

struct Case {
  Op op;
  OpCall call;
  NamedTensors ours = run_op(op, call);

  Case(const std::string& name, const NamedTensors& inputs)
      : op(find_op(name)), call(read_call(op, as_source(inputs), {})) {}

  [[nodiscard]] Screened screened(const NamedTensors& kernel) const {
    OpCall some = call;
    for (const auto& [name, x] : kernel) some.wanted.insert(name);
    return screen(op, some, kernel, ours, [&](const std::string&) { return call.dtype; });
  }
  [[nodiscard]] bool passes(const Tensor& out) const {
    return screened({{"out", out}}).passed.contains("out");
  }
  // With the whole formula at once.
  [[nodiscard]] Expectation expected(const std::string& name) const {
    const auto finish = [&](const std::string&, const Bounded& y) {
      return sizes_of(y, call.dtype);
    };
    return expectation_of(formula_in_tiles(op, call, finish).at(name));
  }
  [[nodiscard]] Mismatch thoroughly(const std::string& name, const Tensor& x) const {
    return mismatch(x, expected(name), call.dtype);
  }
};

}  // namespace

TEST_CASE("the screen finds what the tests of a whole tensor find") {
  const Case norm("rms_norm", {{"x", noise({rows, width}, "x")},
                               {"weight", noise({width}, "weight")},
                               {"out.grad", noise({rows, width}, "dy")}});
  const Screened found = norm.screened(norm.ours);
  CHECK(found.sizes.contains("weight.grad"));
  for (const char* name : {"out", "x.grad"}) {
    const Mismatch whole = norm.thoroughly(name, norm.ours.at(name));
    CHECK(found.passed.at(name).worst == whole.worst);
    CHECK(found.passed.at(name).ratio == doctest::Approx(whole.ratio));
    CHECK(found.passed.at(name).resolution / whole.resolution == doctest::Approx(1));
  }
}

TEST_CASE("the screen skips rows that have our bits, and misses no fault in another") {
  for (const Shape& shape : {Shape{rows, width}, Shape{rows * width}, Shape{rows * 50, 8}}) {
    CAPTURE(shape.size());
    const Case silu("silu", {{"x", drawn(shape, "x", DType::bf16)}});
    const Tensor& out = silu.ours.at("out");
    std::int64_t tiles = 0;
    const Progress progress([&](std::int64_t, std::int64_t all, const char*) { tiles = all; });
    CHECK(silu.passes(out));
    CHECK(tiles == 1);
    for (const std::int64_t i : {std::int64_t{0}, std::int64_t{40'001}, rows * width - 1})
      CHECK(!silu.passes(scaled(out, {i, i + 1}, 1.1)));
    // No single element shows this.
    const Tensor leaning = scaled(out, {2000, 30'000}, 1.006);
    CHECK(silu.thoroughly("out", leaning).outliers == 0);
    CHECK(!silu.passes(leaning));
  }
}

TEST_CASE("the screen passes no telltale mistake, though it is within the tolerance") {
  const Tensor x = drawn({rows, width}, "x", DType::bf16);
  const Case gelu("gelu", {{"x", x}});
  CHECK(gelu.passes(gelu.ours.at("out")));
  CHECK(!gelu.passes(out_of("gelu_tanh", {{"x", x}})));
  const Tensor wide = out_of("gelu", {{"x", cast(x, DType::f32)}});
  CHECK(!gelu.passes(cast(truncated(wide, DType::bf16), DType::bf16)));
}

TEST_CASE("a mistake that outweighs the other rows fails, wherever it is") {
  const auto top_and_rest = [](const Tensor& top, const Tensor& rest) {
    return concatenate({slice(top, 0, {0, rows / 4}), slice(rest, 0, {rows / 4, rows})}, 0);
  };
  const Tensor plain = drawn({rows, width}, "x", DType::bf16);
  const Tensor x = top_and_rest(plain, plain * 0x1p-8);
  const Case gelu("gelu", {{"x", x}});
  const Tensor& right = gelu.ours.at("out");
  const Tensor cut =
      cast(truncated(out_of("gelu", {{"x", cast(x, DType::f32)}}), DType::bf16), DType::bf16);
  CHECK(gelu.passes(right));
  CHECK(!gelu.passes(top_and_rest(out_of("gelu_tanh", {{"x", x}}), right)));
  CHECK(!gelu.passes(top_and_rest(cut, right)));

  // Nor do right rows at the start hide it.
  const auto rest_and_top = [](const Tensor& all) {
    return concatenate({slice(all, 0, {rows / 4, rows}), slice(all, 0, {0, rows / 4})}, 0);
  };
  const Tensor truth = rest_and_top(out_of("gelu", {{"x", cast(x, DType::f32)}}));
  CHECK(unless_cut({}, rest_and_top(top_and_rest(cut, right)), truth, DType::bf16).fails());
  CHECK(!unless_cut({}, rest_and_top(right), truth, DType::bf16).fails());
}

TEST_CASE("a quick tolerance is not above the whole one") {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    // With a common part, errors pile up in sums.
    for (const double mean : {0.0, 2.0}) {
      const auto x = [&](const Shape& shape, const char* name) {
        return cast(noise(shape, name) + mean, dtype);
      };
      NamedTensors packed = Case("quantize", {{"w", x({9, 64}, "w")}}).ours;
      const std::vector<Case> cases{
          {"matmul", {{"a", x({9, 24}, "a")}, {"b", x({24, 7}, "b")}}},
          {"grouped_matmul",
           {{"a", x({9, 24}, "a")},
            {"b", x({2, 24, 7}, "b")},
            {"offsets", Tensor({2}, {4, 8}, DType::i64)}}},
          {"attention",
           {{"q", x({1, 20, 2, 6}, "q")},
            {"k", x({1, 20, 1, 6}, "k")},
            {"v", x({1, 20, 1, 6}, "v")},
            {"sinks", x({2}, "sinks")},
            {"out.grad", x({1, 20, 2, 6}, "dy")}}},
          {"experts",
           {{"x", x({4, 6}, "x")},
            {"gate_up", x({2, 10, 6}, "up") / 4},
            {"down", x({2, 6, 5}, "down")},
            {"indices", Tensor({4, 2}, {0, 1, 1, 0, 1, 1, 0, 1}, DType::i64)},
            {"weights", x({4, 2}, "w")},
            {"out.grad", x({4, 6}, "dy")}}},
          {"quantized_matmul",
           {{"x", x({5, 64}, "x")},
            {"w", packed["out"]},
            {"scales", packed["scales"]},
            {"biases", packed["biases"]},
            {"out.grad", x({5, 9}, "dy")}}}};
      for (const Case& each : cases) {
        OpCall quick = each.call;
        quick.placement.sums.understates = true;
        const Results full = each.op.formula(each.call);
        for (const auto& named : each.op.formula(quick)) {
          const Fields low = named.second.fields();
          const Fields high = full.at(named.first).fields();
          INFO(each.op.name, " ", named.first, " ", to_string(dtype), " ", mean);
          CHECK(relative_error(low[0], high[0]) < 1e-12);
          for (std::size_t i = 1; i < low.size(); ++i) CHECK(all(less_equal(low[i], high[i])));
        }
      }
    }
  }
}

TEST_CASE("screened attention fails where the whole formula does") {
  const auto x = [](const char* name) { return drawn({8, 16, 16, 64}, name, DType::bf16); };
  const Case attention("attention", {{"q", x("q")}, {"k", x("k")}, {"v", x("v")}});
  const Tensor& out = attention.ours.at("out");
  const double resolution = attention.screened({{"out", out}}).least_resolutions.at("out");
  const double in_full = mismatch(out, attention.expected("out")).resolution;
  CHECK(resolution >= in_full);
  CHECK(resolution < 4 * in_full);
  const Tensor wrong = scaled(out, {640, 704}, 1.06);
  CHECK(attention.screened({{"out", wrong}}).sizes.empty());
  CHECK(attention.thoroughly("out", wrong).fails());
}

// Within a tile, sorted values would all seem to round alike.
TEST_CASE("a large reduction of sorted values shows a factor of one rounding") {
  const Tensor x = cast(cast(arange(1 << 18), DType::f32) * Tensor({2, 1}, {1, 2}), DType::bf16);
  const Tensor total = sum(cast(x, DType::f32), 0);
  CHECK(passes("all_reduce", {{"x", x}}, {{"out", cast(total, DType::bf16)}}));
  CHECK(!passes("all_reduce", {{"x", x}}, {{"out", cast(total * 1.002, DType::bf16)}}));
}

TEST_CASE("a screened product's resolution is not finer than the whole one's") {
  const Case product("matmul", {{"a", noise({rows, 24}, "a")}, {"b", noise({24, width}, "b")}});
  const Tensor& out = product.ours.at("out");
  const double resolution = product.screened({{"out", out}}).passed.at("out").resolution;
  CHECK(product.thoroughly("out", scaled(out, {0, out.numel()}, 1 + 1.1 * resolution)).fails());
  CHECK(!product.passes(scaled(out, {width, 2 * width}, 1.0001)));
}

TEST_CASE("each op's tiles have the values and errors of the whole") {
  const auto x = [](const Shape& shape, const char* name) { return noise(shape, name); };
  const Tensor ids({2, 4}, {9, 0, 3, 9, 9, 1, 3, 7}, DType::i64);
  const std::vector<Case> cases{
      {"embedding", {{"weight", x({11, 6}, "w")}, {"ids", ids}, {"out.grad", x({2, 4, 6}, "dy")}}},
      {"rotary", {{"x", x({2, 4, 3, 4}, "x")}, {"out.grad", x({2, 4, 3, 4}, "dy")}}},
      {"rotary", {{"x", x({2, 4, 3, 4}, "x")}, {"positions", ids}}},
      {"matmul",
       {{"a", x({2, 140, 3}, "a")},
        {"b", x({3, 260}, "b")},
        {"bias", x({260}, "c")},
        {"out.grad", x({2, 140, 260}, "dy")}}},
      {"matmul",
       {{"a", x({3, 1, 160, 2}, "a")},
        {"b", x({3, 1, 2, 260}, "b")},
        {"bias", x({260}, "c")},
        {"out.grad", x({3, 1, 160, 260}, "dy")}}}};
  for (const Case& each : cases) {
    CAPTURE(each.op.name);
    const auto tiled = formula_in_tiles(
        each.op, each.call,
        [](const std::string&, const Bounded& y) {
          return Fields{y.value(), y.variance(), y.in_all()};
        },
        20);
    for (const auto& [name, whole] : each.op.formula(each.call)) {
      CHECK(relative_error(tiled.at(name)[0], whole.value()) < 1e-14);
      CHECK(relative_error(tiled.at(name)[1], whole.variance()) < 1e-12);
      CHECK(relative_error(tiled.at(name)[2], whole.in_all()) < 1e-2);  // A last tile is narrower.
    }
  }
}

}  // namespace goldshard::test
