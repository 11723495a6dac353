#include <cstdint>
#include <vector>

#include <goldshard/parallel/regions.hpp>

#include "support/gradients.hpp"
#include "support/oracle.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a gradient that passes back through an all-to-all is still one sum") {
  for (const int ranks : {1, 2, 3, 5}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      on_ranks(ranks, [&](const Group& group) {
        INFO(ranks, " ranks, ", to_string(dtype));
        // Rank 1 starts with no rows. Each row is used at home, and twice where it arrives.
        const auto rows = [](int rank) { return rank == 1 ? 0 : 4 + rank; };
        const auto sizes = [&](int rank) { return ragged_sizes(rows(rank), ranks, rank); };
        const auto values = [&](int rank) { return noise({rows(rank), 6}, 10 + rank, dtype); };
        const auto loss = [&](const Variable& v, int seed) {
          return sum(sin(linear(v, constant(noise({3, 6}, seed, dtype)))));
        };
        const int me = group.rank();
        const Variable dense(values(me));
        backward(loss(dense, 1) + loss(dense, 2) + loss(dense, 3));

        const Variable x(values(me));
        const Variable moved = all_to_all(x, group, {.sizes = sizes(me)});
        backward(loss(x, 1) + loss(moved, 2) + loss(moved, 3));
        std::vector<Tensor> pieces(ranks);
        for (int rank = 0; rank < ranks; ++rank)
          pieces[rank] = split(values(rank), 0, sizes(rank))[me];
        CHECK(same_bits(moved.value(), concatenate(pieces, 0)));
        CHECK(same_bits(x.grad(), dense.grad()));
      });
    }
  }
}

TEST_CASE("an even all-to-all along another axis sends each gradient home") {
  on_ranks(3, [](const Group& group) {
    const Variable x(noise({2, 6}, group.rank()));
    const Tensor dy = noise({2, 6}, 10 + group.rank());
    backward(all_to_all(x, group, {.axis = -1}), dy);
    CHECK(same_bits(x.grad(), all_to_all(dy, group, {.axis = 1})));
  });
}

}  // namespace
}  // namespace goldshard::test
