// Collectives as free functions on a tensor and a group.

#include <doctest/doctest.h>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/core/error.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "support/world.hpp"

namespace goldshard {
namespace {

TEST_CASE("on a group of one, everything comes back unchanged") {
  const Group alone;
  const Tensor x({2}, {1, 2});
  CHECK(alone.rank() == 0);
  CHECK(alone.size() == 1);
  CHECK(alone.is_main());
  for (const ReduceOp op :
       {ReduceOp::sum, ReduceOp::avg, ReduceOp::min, ReduceOp::max, ReduceOp::prod}) {
    CHECK(same_bits(all_reduce(x, alone, {.op = op}), x));
    CHECK(same_bits(all_reduce(x, alone, {.op = op, .algorithm = Algorithm::ring}), x));
    CHECK(same_bits(reduce_scatter(x, alone, {.op = op}), x));
  }
  CHECK(same_bits(all_gather(x, alone), Tensor({1, 2}, {1, 2})));
  CHECK(same_bits(broadcast(x, alone), x));
  CHECK(same_bits(scatter_tensor(x, alone, 0), x));
  CHECK(same_bits(gather_tensor(x, alone, 0), x));
  CHECK(same_bits(sync_gradients(x, alone), x));
  barrier(alone);
}

TEST_CASE("all-reduce, reduce-scatter and gradient averaging") {
  for (const int n : {2, 3, 4}) {
    test::on_ranks(n, [n](const Group& world) {
      CHECK(world.size() == n);
      CHECK(world.is_main() == (world.rank() == 0));
      const double mine = world.rank() + 1;
      const double total = n * (n + 1) / 2.0;
      const double factorial = n == 2 ? 2 : (n == 3 ? 6 : 24);
      const Tensor x = full({2}, mine);
      CHECK(same_bits(all_reduce(x, world), full({2}, total)));
      CHECK(same_bits(all_reduce(x, world, {.op = ReduceOp::avg}), full({2}, total / n)));
      CHECK(same_bits(all_reduce(x, world, {.op = ReduceOp::min}), full({2}, 1)));
      CHECK(same_bits(all_reduce(x, world, {.op = ReduceOp::max}), full({2}, n)));
      CHECK(same_bits(all_reduce(x, world, {.op = ReduceOp::prod}), full({2}, factorial)));

      const Tensor ramp = arange(n, DType::f32);
      CHECK(reduce_scatter(ramp * mine, world).item() == world.rank() * total);
      CHECK(reduce_scatter(ramp * mine, world, {.op = ReduceOp::avg}).item() ==
            world.rank() * total / n);

      CHECK(same_bits(sync_gradients(x, world), full({2}, total / n)));
      const std::vector<Tensor> averages = sync_gradients(std::vector{x, ramp * mine}, world);
      CHECK(same_bits(averages.at(0), full({2}, total / n)));
      CHECK(same_bits(averages.at(1), ramp * (total / n)));
    });
  }
}

TEST_CASE("broadcast from any root, all-gather and barrier") {
  for (const int n : {2, 3, 4}) {
    test::on_ranks(n, [n](const Group& world) {
      const Tensor x = Tensor({2}, {0, 1}) + 2 * world.rank();
      CHECK(same_bits(broadcast(x, world), Tensor({2}, {0, 1})));
      for (int root = 0; root < n; ++root) {
        CHECK(same_bits(broadcast(x, world, {.root = root}), Tensor({2}, {0, 1}) + 2 * root));
      }
      barrier(world);
      CHECK(same_bits(all_gather(x, world), reshape(arange(2 * n, DType::f32), {n, 2})));
    });
  }
}

TEST_CASE("scatter_tensor and gather_tensor work along every dimension, or say why not") {
  for (const int n : {2, 3, 4}) {
    test::on_ranks(n, [n](const Group& world) {
      const Tensor x = normal({n, 2 * n, 3 * n}, {.seed = 1});
      for (const int axis : {0, 1, 2}) {
        const Tensor piece = scatter_tensor(world.is_main() ? x : zeros(x.shape()), world, axis);
        const std::int64_t each = axis + 1;
        CHECK(same_bits(piece, slice(x, axis, {world.rank() * each, (world.rank() + 1) * each})));
        CHECK(same_bits(gather_tensor(piece, world, axis), x));
      }
      CHECK_THROWS_WITH_AS((void)scatter_tensor(ones({n + 1}), world, 0),
                           doctest::Contains("cannot split axis 0"), InputError);
    });
  }
}

TEST_CASE("the ring really passes chunks from neighbour to neighbour") {
  for (const int n : {2, 3, 4}) {
    test::on_ranks(n, [n](const Group& world) {
      const auto input = [&](int rank) { return normal({n, 50}, {.step = rank % n}); };
      const Tensor total = all_reduce(input(world.rank()), world, {.algorithm = Algorithm::ring});
      // Chunk c sets out from rank c + 1, and is rounded at every rank on its way round.
      for (int chunk = 0; chunk < n; ++chunk) {
        Tensor expected = input(chunk + 1);
        for (int hop = 2; hop <= n; ++hop) expected = expected + input(chunk + hop);
        CHECK(
            same_bits(slice(total, 0, {chunk, chunk + 1}), slice(expected, 0, {chunk, chunk + 1})));
      }
      CHECK(world.traffic().exchanged_bytes == 2 * (n - 1) * 50 * 4);
    });
  }
}

}  // namespace
}  // namespace goldshard
