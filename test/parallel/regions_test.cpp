#include <goldshard/nn/functions.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/regions.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("each branch is reduced once, on its own axis of a mesh") {
  on_ranks(4, [](const Group& world) {
    const Group tp = make_parallel_groups(world, {.tensor = 2, .data = 2}).tensor;
    const double share = 1 + tp.rank();
    const Tensor shared_expert = Sum(full({}, share)).partial_over(tp).round(DType::f32);
    CHECK((Sum(shared_expert) + Sum(full({}, 10 * share)).partial_over(tp))
              .round(DType::f32)
              .item() == 33);
    CHECK(reduce_from_region(constant(full({}, 11 * share)), tp).value().item() == 33);
  });
}

TEST_CASE("an all-reduce does not multiply the gradient by the number of ranks") {
  on_ranks(2, [](const Group& group) {
    const double data = 1 + 2 * group.rank();
    const Variable local(full({}, 2));
    const Variable shared(full({}, 2));
    const Variable loss = reduce_from_region(local * data, group);
    backward(loss);
    backward(reduce_from_region(copy_to_region(shared, group) * data, group));
    CHECK(loss.value().item() == 8);
    CHECK(local.grad().item() == data);
    CHECK(shared.grad().item() == 4);
  });
}

TEST_CASE("a weight that ranks use on different data gets the sum of their terms") {
  on_ranks(2, [](const Group& group) {
    const Parameter gain("gain", ones({1}), {.summed_over = {group}});
    const Variable x = constant(full({1, 1}, 5));
    backward(rms_norm(x, gain, 0), full({1, 1}, 1 + 2 * group.rank()));
    CHECK(gain.grad().item() == 4);
  });
}

TEST_CASE("a statistic of a split axis is one sum over the ranks") {
  on_ranks(2, [](const Group& group) {
    const Tensor x = full({2}, group.is_main() ? 1 : 7);
    const Tensor rms = Sum::product(x, x, {0}).partial_over(group).round(
        DType::f32, {.divisor = 4, .square_root = true});
    CHECK(same_bits(x / rms, full({2}, group.is_main() ? 0.2 : 1.4)));

    // Rows split 3 + 2, and then 1 + 0: a mean of means would give 5 and NaN.
    for (const Tensor& all : {reshape(arange(10, DType::f32), {5, 2}), Tensor({1, 2}, {2, 4})}) {
      const Tensor rows = slice(all, 0, shard_ranges(all.size(0), group, {Split::balanced})[0]);
      const Tensor average =
          Sum::over(rows, {0, 1}).partial_over(group).round(DType::f32, {.divisor = all.numel()});
      CHECK(average.item() == (all.size(0) == 5 ? 4.5 : 3));
    }
  });
}

TEST_CASE("a reduce-scatter gathers its gradient") {
  on_ranks(3, [](const Group& group) {
    const Variable x(arange(4, DType::f32) * group.rank());
    const Range mine = shard_ranges(4, group, {Split::balanced})[0];
    const Variable y = reduce_scatter_to_region(x, group, 0, Split::balanced);
    backward(y, slice(noise({4}), 0, mine));
    CHECK(same_bits(y.value(), 3 * arange(mine, DType::f32)));
    CHECK(same_bits(x.grad(), noise({4})));
    CHECK_REFUSES(scatter_to_region(x, group, 0), "cannot split 4 indices evenly over 3 ranks");
  });
}

TEST_CASE("a gradient that underflows keeps its sign through a gather") {
  on_ranks(2, [](const Group& group) {
    const Variable x(ones({1}, DType::f16));
    backward(gather_from_region(x, group, 0) * -0x1p-20, full({2}, 0x1p-20, DType::f16));
    CHECK(same_bits(x.grad(), full({1}, -0.0, DType::f16)));

    const Variable pair(ones({2}, DType::f16));
    backward(gather_from_region(slice(pair, 0, {1, 2}), group, 0) * -0x1p-20,
             full({2}, 0x1p-20, DType::f16));
    CHECK(same_bits(pair.grad(), Tensor({2}, {0.0, -0.0}, DType::f16)));
  });
}

TEST_CASE("ranks are numbered with the tensor index fastest") {
  on_ranks(12, [](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, {2, 2, 3});
    CHECK(world.rank() ==
          (groups.pipeline.rank() * 2 + groups.data.rank()) * 2 + groups.tensor.rank());
    CHECK(groups.ends.size() == (groups.pipeline.rank() == 1 ? 1 : 2));
    CHECK_REFUSES(make_parallel_groups(world, {2, 2, 2}), "does not fit a world of 12");
  });
}

TEST_CASE("a bf16 parameter that is scattered or gathered has the dense gradient in f32") {
  on_ranks(2, [](const Group& group) {
    const Tensor x = cast(normal({6, 4, 4}, {.name = "x"}), DType::bf16);
    const Tensor dy = cast(normal({6, 4, 4}, {.name = "dy"}), DType::bf16);
    const auto make = [] { return Parameter("w", noise({4, 4}), {.dtype = DType::bf16}); };
    const Range rows = balanced_range(4, 2, group.rank());

    // A table of positions under sequence parallelism, over two micro-batches.
    const Parameter dense_table = make();
    const Parameter table = make();
    backward(constant(x) * dense_table, dy);
    for (const Range samples : {Range{0, 3}, Range{3, 6}}) {
      const Slice part = Slice(x.shape()).with(0, samples).with(1, rows);
      backward(constant(slice(x, part)) * scatter_to_region(table, group, 0), slice(dy, part));
    }
    CHECK(same_bits(table.grad(), dense_table.grad()));

    // A weight that is stored in shards, and used whole on each rank's samples.
    const Parameter dense = make();
    const Parameter shard = shard_of(dense, group, 0, {rows});
    const Range samples = balanced_range(6, 2, group.rank());
    backward(linear(constant(x), dense), dy);
    backward(linear(constant(slice(x, 0, samples)),
                    copy_to_region(gather_from_region(shard, group, 0), group)),
             slice(dy, 0, samples));
    CHECK(same_bits(shard.grad(), slice(dense.grad(), 0, rows)));
  });
}

}  // namespace
}  // namespace goldshard::test
