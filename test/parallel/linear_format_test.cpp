#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/regions.hpp>

#include "support/gradients.hpp"
#include "support/oracle.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

using enum LinearFormat;

// Magnitudes vary widely, so that a maximum of the wrong elements shows.
Tensor spiky(const Shape& shape, std::uint64_t seed, DType dtype = DType::f32) {
  return cast(noise(shape, seed) * exp(noise(shape, seed + 100)), dtype);
}

struct Products {
  Tensor y;
  Tensor dx;
  Tensor dw;
};

Products products_of(const Tensor& x, const Tensor& w, const Tensor& dy,
                     const LowPrecision& precision) {
  const ColumnParallelLinear layer(Linear(Parameter("w", w)), Group(), {.precision = precision});
  const Variable input(x);
  const Variable y = layer(input);
  backward(y, dy);
  return {y.value(), input.grad(), layer.local().weight().grad()};
}

TEST_CASE("each product is the exact one of its operands, quantized along the summed axis") {
  const std::vector<std::vector<BlockFormat>> codes{{BlockFormat::fp8_e4m3, BlockFormat::fp8_e5m2},
                                                    {BlockFormat::mxfp8},
                                                    {BlockFormat::mxfp4},
                                                    {BlockFormat::nvfp4}};
  const Tensor x = spiky({2, 35, 37}, 1);
  const Tensor w = spiky({33, 37}, 2);
  const Tensor dy = spiky({2, 35, 33}, 3);
  for (const LinearFormat format : {fp8, mxfp8, mxfp4, nvfp4}) {
    for (const ScaleRule rule : {ScaleRule::ocp, ScaleRule::nvidia}) {
      CAPTURE(to_string(format));
      const auto in_format = [&](const Tensor& matrix, bool is_gradient) {
        const std::vector<BlockFormat>& both = codes[static_cast<int>(format)];
        const BlockQuantized q =
            block_quantize(matrix, is_gradient ? both.back() : both[0], {rule});
        return q.values * q.tensor_scale;
      };
      // [B · T, N], a sequence at a time.
      const auto tokens = [&](const Tensor& all, bool is_gradient, bool along_positions) {
        std::vector<Tensor> rows;
        for (const Tensor& one : split(reshape(all, {70, -1}), 0, {35, 35})) {
          rows.push_back(along_positions ? transpose(in_format(transpose(one), is_gradient))
                                         : in_format(one, is_gradient));
        }
        return concatenate(rows, 0);
      };
      const Products found = products_of(x, w, dy, {format, rule});
      CHECK(same_bits(
          reshape(found.y, {70, -1}),
          exact_matmul(tokens(x, false, false), transpose(in_format(w, false)), DType::f32)));
      CHECK(same_bits(reshape(found.dx, {70, -1}),
                      exact_matmul(tokens(dy, true, false),
                                   transpose(in_format(transpose(w), false)), DType::f32)));
      CHECK(same_bits(found.dw, exact_matmul(transpose(tokens(dy, true, true)),
                                             tokens(x, false, true), DType::f32)));
    }
  }
}

TEST_CASE("mxfp8 keeps the digits of values that are too small for bf16") {
  const Tensor x = spiky({1, 3, 40}, 1) * 0x1p-132;
  const Tensor w = spiky({5, 40}, 2) * 0x1p100;
  const auto values = [](const Tensor& each) {
    return block_quantize(each, BlockFormat::mxfp8).values;
  };
  CHECK_FALSE(same_bits(cast(cast(values(x), DType::bf16), DType::f32), values(x)));
  CHECK(same_bits(reshape(products_of(x, w, ones({1, 3, 5}), {mxfp8}).y, {3, 5}),
                  exact_matmul(reshape(values(x), {3, 40}), transpose(values(w)), DType::f32)));
}

TEST_CASE("mxfp4 gives what follows from the rules, on a small layer") {
  // x's rows have the scales 1 and 1/4 and become (6, 0.5), (1, -1); its columns have 1 and 1/4
  // too, and become (6, 1), (0.25, -1). w's row becomes (4, 0), and its columns 4 and 0.1875.
  // dy's rows become 4 and 0.1875, and its column (4, 0).
  const Products found = products_of(Tensor({1, 2, 2}, {7, 0.3, 1.1, -1}), Tensor({1, 2}, {5, 0.2}),
                                     Tensor({1, 2, 1}, {4, 0.2}), {mxfp4});
  CHECK(same_bits(found.y, Tensor({1, 2, 1}, {24, 4})));
  CHECK(same_bits(found.dx, Tensor({1, 2, 2}, {16, 0.75, 0.75, 0.03515625})));
  CHECK(same_bits(found.dw, Tensor({1, 2}, {24, 1})));
}

struct Cuts {
  ParallelSizes sizes;
  Shape x;
  std::vector<std::int64_t> fused;
  ContextOrder order = ContextOrder::zigzag;
  bool by_sequence = false;
};

void check_dense_bits(const Cuts& cuts, LinearFormat format, DType dtype, const Group& world) {
  const std::int64_t width = cuts.x[2];
  const std::int64_t middle = cuts.fused[0] + cuts.fused[1];
  const auto layer = [&](const char* name, std::int64_t in, std::int64_t out, WeightLayout layout) {
    const Tensor w = spiky({out, in}, in, dtype) / 8;
    return Linear(Parameter(name, layout == WeightLayout::in_out ? transpose(w) : w),
                  Parameter(name + std::string(".bias"), noise({out}, 4, dtype)), layout);
  };
  const Linear up = layer("up", width, middle, WeightLayout::out_in);
  const Linear down = layer("down", cuts.fused[0], width, WeightLayout::in_out);
  const Tensor all_x = spiky(cuts.x, 5, dtype);
  const Tensor all_dy = spiky(cuts.x, 6, dtype);

  // The output, the input's gradient and the parameters', with their places.
  const auto run = [&](const ParallelGroups& groups) {
    const Sharding uneven{.split = Split::balanced};
    const ContextSplit context(cuts.x[1], groups.context, cuts.order);
    const LowPrecision precision{.format = format, .context = context};
    const ColumnParallelLinear column(
        up, groups.tensor, {{.split = Split::balanced, .fused = cuts.fused}, false, precision});
    const RowParallelLinear row(
        down, groups.tensor,
        {.sharding = uneven,
         .sequence_axis = cuts.by_sequence ? std::optional(1) : std::nullopt,
         .precision = precision});
    Slice mine = Slice(cuts.x)
                     .with(0, shard_ranges(cuts.x[0], groups.samples, uneven))
                     .with(1, context.positions());
    if (cuts.by_sequence)
      mine = mine.narrow(1, shard_ranges(mine.local_shape()[1], groups.tensor, uneven)[0]);
    const Variable x(slice(all_x, mine));
    const Variable both = column(cuts.by_sequence ? gather_from_region(x, groups.tensor, 1) : x);
    const std::int64_t half = both.shape()[2] / 2;
    const Variable y = row(tanh(slice(both, 2, {0, half})) + slice(both, 2, {half, 2 * half}));
    backward(y, slice(all_dy, mine));
    std::vector<Shard> results{{y.value(), mine}, {x.grad(), mine}};
    for (const Parameter& each : column.parameters() + row.parameters()) {
      results.push_back(
          {each.grad_terms().value().partial_over(groups.data).round(DType::f32), each.slice()});
    }
    return results;
  };
  const std::vector<Shard> dense = run({});
  const std::vector<Shard> sharded = run(make_parallel_groups(world, cuts.sizes));
  for (std::size_t i = 0; i < dense.size(); ++i) {
    CAPTURE(i);
    CHECK(all(is_finite(dense[i].value)));
    CHECK(same_bits(sharded[i].value, slice(dense[i].value, sharded[i].slice)));
  }
}

TEST_CASE("blocks may straddle shards and positions, and ranks may hold nothing") {
  const std::vector<Cuts> all_cuts{
      {{.tensor = 3}, {2, 5, 40}, {50, 50}},
      {{.tensor = 2, .context = 3}, {2, 70, 9}, {21, 21}, ContextOrder::zigzag, true},
      {{.data = 2, .context = 2}, {3, 45, 9}, {5, 5}, ContextOrder::contiguous},
      {{.tensor = 3, .data = 2, .context = 3}, {1, 2, 4}, {2, 2}, ContextOrder::zigzag, true}};
  for (const Cuts& cuts : all_cuts) {
    on_ranks(cuts.sizes.tensor * cuts.sizes.data * cuts.sizes.context, [&](const Group& world) {
      for (const LinearFormat format : {fp8, mxfp8, mxfp4, nvfp4}) {
        INFO(to_string(format), " on ", world.size(), " ranks");
        for (const DType dtype : {DType::f32, DType::bf16})
          check_dense_bits(cuts, format, dtype, world);
      }
    });
  }
}

TEST_CASE("no format hides an infinity, and it stays in its own sequence") {
  const Tensor dy = cast(Tensor({2, 1, 2}, {1, HUGE_VAL, 1, 2}), DType::f16);
  for (const LinearFormat format : {fp8, mxfp8, mxfp4, nvfp4}) {
    CAPTURE(to_string(format));
    const Products found =
        products_of(ones({2, 1, 3}, DType::f16), ones({2, 3}, DType::f16), dy, {format});
    CHECK_FALSE(any(is_finite(slice(found.dw, 0, {1, 2}))));
    CHECK_FALSE(any(is_finite(slice(found.dx, 0, {0, 1}))));
    CHECK(all(is_finite(slice(found.dx, 0, {1, 2}))));
  }
}

TEST_CASE("a layer in a format needs sequences, and the positions that it was told of") {
  CHECK_REFUSES(products_of(ones({4, 3}), ones({2, 3}), ones({4, 2}), {fp8}),
                "\"w\" in fp8 needs f32, f16 or bf16 [B, T, features], not f32[4, 3]");
  CHECK_REFUSES(products_of(ones({1, 4, 3}), ones({2, 3}), ones({1, 4, 2}),
                            {.format = fp8, .context = ContextSplit(8, Group())}),
                "holds 8 of 8 positions, but was given f32[1, 4, 3]");
}

}  // namespace
}  // namespace goldshard::test
