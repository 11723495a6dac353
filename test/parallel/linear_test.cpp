#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/regions.hpp>

#include "support/gradients.hpp"
#include "support/oracle.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

// The gradients of this rank's shards are their slices of the dense ones.
void check_gradients_match(const Parameters& sharded, const Parameters& dense) {
  REQUIRE(sharded.size() == dense.size());
  for (std::size_t i = 0; i < dense.size(); ++i)
    CHECK(same_bits(sharded[i].grad(), slice(dense[i].grad(), sharded[i].slice())));
}

TEST_CASE("column then row has the dense bits, with uneven and empty shards") {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const int ranks : {1, 2, 3, 7}) {
      for (const bool by_sequence : {false, true}) {
        on_ranks(ranks, [&](const Group& group) {
          const Linear up("up", 9, 5, {.dtype = dtype});
          const Linear down("down", 5, 9, {.dtype = dtype});
          const Variable dense_x(noise({2, 4, 9}, 1, dtype));
          const Tensor dy = noise({2, 4, 9}, 2, dtype);
          const Variable dense_y = dense_x + down(gelu(up(tanh(dense_x))));
          backward(dense_y, dy);

          const Sharding uneven{.split = Split::balanced};
          const ColumnParallelLinear column(up, group, {uneven});
          const RowParallelLinear row(
              down, group,
              {.sharding = uneven, .sequence_axis = by_sequence ? std::optional(1) : std::nullopt});
          const Range mine = by_sequence ? shard_ranges(4, group, uneven)[0] : Range{0, 4};
          const Variable x(slice(dense_x.value(), 1, mine));
          const Variable h = tanh(x);
          const Variable y =
              x + row(gelu(column(by_sequence ? gather_from_region(h, group, 1) : h)));
          backward(y, slice(dy, 1, mine));

          CHECK(same_bits(y.value(), slice(dense_y.value(), 1, mine)));
          check_gradients_match(column.parameters() + row.parameters(),
                                up.parameters() + down.parameters());
          CHECK(same_bits(x.grad(), slice(dense_x.grad(), 1, mine)));
        });
      }
    }
  }
}

TEST_CASE("a row layer's output is the exact sum, with the bias once") {
  const auto operands = hard_operands("cancelling", {3, 11, 4}, DType::f32, 1);
  const Tensor bias = noise({4});
  on_ranks(4, [&](const Group& group) {
    const Linear dense(Parameter("w", operands.second), Parameter("b", bias), WeightLayout::in_out);
    const RowParallelLinear layer(dense, group,
                                  {.sharding = {Split::balanced}, .input = RowInput::whole});
    CHECK(same_bits(layer(constant(operands.first)).value(),
                    exact_matmul(operands.first, operands.second, DType::f32, bias)));
  });
}

TEST_CASE("a row layer's bias is neither added nor differentiated once for each rank") {
  on_ranks(2, [](const Group& group) {
    const Linear dense(Parameter("w", ones({1, 4})), Parameter("b", full({1}, 10)));
    const RowParallelLinear layer(dense, group, {.input = RowInput::whole});
    const Variable y = layer(constant(broadcast_to(Tensor({4}, {1, 2, 3, 4}), {3, 4})));
    backward(sum(y));
    CHECK(same_bits(y.value(), full({3, 1}, 20)));
    CHECK(layer.local().bias()->grad().item() == 3);
  });
}

TEST_CASE("each part of a fused weight is cut on its own, and gathering restores the order") {
  on_ranks(2, [](const Group& group) {
    const Linear dense("qkv", 3, 8);
    const ColumnParallelLinear layer(dense, group,
                                     {.sharding = {.fused = {4, 2, 2}}, .gather_output = true});
    const std::int64_t r = group.rank();
    CHECK(layer.local().weight().slice().ranges(0) ==
          std::vector<Range>{{2 * r, 2 * r + 2}, {4 + r, 5 + r}, {6 + r, 7 + r}});

    const Variable x(noise({5, 3}));
    const Variable dense_x(x.value());
    const Variable y = layer(x);
    const Variable dense_y = dense(dense_x);
    backward(y, noise({5, 8}, 2));
    backward(dense_y, noise({5, 8}, 2));
    CHECK(same_bits(y.value(), dense_y.value()));
    CHECK(same_bits(x.grad(), dense_x.grad()));
    check_gradients_match(layer.parameters(), dense.parameters());
    CHECK_REFUSES(ColumnParallelLinear(Linear("gate_up", 3, 6), group, {{.fused = {3, 3}}}),
                  "cannot split 3 output features evenly over 2 ranks");
  });
}

TEST_CASE("a shard must know its group") {
  on_ranks(2, [](const Group& group) {
    CHECK_REFUSES(ColumnParallelLinear::from_shards(Linear("fc", 2, 2), group),
                  "\"fc.weight\" is not split over group");
  });
}

TEST_CASE("a row layer on a whole input that has other uses has the dense gradient") {
  on_ranks(2, [](const Group& group) {
    const Linear dense("fc", 8, 8);
    const auto input_gradient = [](const auto& layer) {
      const Variable x(noise({25, 8}));
      backward(x + layer(x), normal({25, 8}, {.seed = 3}));
      return x.grad();
    };
    CHECK(same_bits(input_gradient(RowParallelLinear(dense, group, {.input = RowInput::whole})),
                    input_gradient(dense)));
    CHECK_REFUSES(RowParallelLinear(dense, group)(constant(noise({3, 8}))), "use RowInput::whole");
    CHECK_REFUSES(RowParallelLinear(dense, group, {.sequence_axis = -1})(constant(noise({3, 4}))),
                  "is that of the features");
  });
}

}  // namespace
}  // namespace goldshard::test
