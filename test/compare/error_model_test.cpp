// The parts of the judges that stand in for plainer ones.

#include <cmath>

#include "compare/replay/attention_mask.hpp"
#include "compare/replay/precision.hpp"
#include "judge/bounds/exponential.hpp"
#include "judge/op_verdicts.hpp"
#include "judge/ops/tiles.hpp"
#include "support/checks.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("the judges' exponential agrees with the standard one") {
  for (int i = -70700; i <= 70800; i += 7) {
    const double x = i / 100.0;
    REQUIRE(std::abs(bounds::exponential(x) / std::exp(x) - 1) < 1e-15);
  }
  CHECK(bounds::exponential(0) == 1);
  CHECK(bounds::exponential(-HUGE_VAL) == 0);
  CHECK(bounds::exponential(1e300) == HUGE_VAL);
  CHECK(std::isnan(bounds::exponential(NAN)));
}

TEST_CASE("two large values that look cut off prove nothing, and all values do") {
  const Tensor is_large = less(arange(200), 2);
  const Tensor right = select(is_large, full({200}, 1007.9), abs(noise({200}, "x")));
  const Tensor cut_off = cut(right, 16);
  const auto seems_cut = [&](const Tensor& actual) {
    return likeness(actual, right, cut_off, DType::bf16).fails();
  };
  CHECK(!seems_cut(select(is_large, cut_off, wide(cast(right, DType::bf16)))));
  CHECK(seems_cut(cut_off));
}

TEST_CASE("a formula in tiles has the values and errors of the whole") {
  const Op op = find_op("layer_norm");
  const NamedTensors inputs{{"x", noise({3, 7, 40}, "x")},
                            {"weight", noise({40}, "weight")},
                            {"bias", noise({40}, "bias")},
                            {"out.grad", noise({3, 7, 40}, "dy")}};
  const OpCall call = read_call(op, as_source(inputs), {});
  const auto as_it_is = [](const std::string&, const Bounded& x) { return x; };
  const Results whole = formula_in_tiles(op, call, as_it_is);
  REQUIRE(whole.size() == 4);
  for (const auto& [name, tiled] : formula_in_tiles(op, call, as_it_is, 160)) {
    CHECK(same_bits(tiled.value(), whole.at(name).value()));
    CHECK(same_bits(tiled.variance(), whole.at(name).variance()));
    CHECK(relative_error(tiled.in_all(), whole.at(name).in_all()) < 1e-12);
  }
}

TEST_CASE("under an f16 mask, a query without a key still prefers a much larger score") {
  replay::Setting setting{
      .batch = {.ids = zeros({1, 3}, DType::i64), .keys = zeros({1, 3}, DType::boolean)}};
  const Tensor scores = broadcast_to(Tensor({3}, {3, 20, -5}), {1, 1, 3, 3});
  const auto last_row = [&](replay::Keyless keyless) {
    setting.keyless = keyless;
    return reshape(slice(replay::Mask{setting}.softmax(scores, {{0, 3}, {0, 3}}), 2, {2, 3}), {3});
  };
  CHECK(same_bits(last_row(replay::Keyless::zeros), zeros({3})));
  CHECK(same_bits(last_row(replay::Keyless::average), full({3}, 1.0 / 3)));
  CHECK(relative_error(last_row(replay::Keyless::coarse), Tensor({3}, {0, 1, 0})) < 1e-12);
}

TEST_CASE(
    "a sum may lose all its subnormal terms, but not terms that are a hundred times as large") {
  const auto losing_all = [](double term) {
    const Tensor total = full({1}, 256 * term);
    const Tensor stddev =
        replay::sum_stddev(total, full({1}, 16 * term), {256}, bounds::storing(DType::bf16));
    return mismatch(zeros({1}), {total, stddev, stddev});
  };
  CHECK(!losing_all(0x1.fp-127).fails());
  CHECK(losing_all(0x1p-120).fails());
}

}  // namespace
}  // namespace goldshard::test
