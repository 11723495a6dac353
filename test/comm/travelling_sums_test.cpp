#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/comm/sums.hpp>

#include "support/checks.hpp"
#include "support/oracle.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

// The terms of a times b that rank `rank` of `ranks` has. Some ranks have none.
Sum ragged_terms(const Tensor& a, const Tensor& b, int ranks, int rank) {
  const std::vector<std::int64_t> sizes = ragged_sizes(a.size(1), ranks, 5);
  return Sum::matmul(split(a, 1, sizes)[rank], split(b, 0, sizes)[rank]);
}

TEST_CASE("a reduce-scattered Sum is still exact when more terms join it") {
  for (const int ranks : {1, 2, 3, 5}) {
    on_ranks(ranks, [&](const Group& group) {
      for (std::uint64_t seed = 0; const std::string& kind : data_kinds()) {
        INFO(ranks, " ranks, ", kind);
        const auto [a, b] = hard_operands(kind, {4, 30, 3}, DType::f32, ++seed);
        const int axis = static_cast<int>(seed % 2);
        const auto sizes = ragged_sizes(axis == 0 ? 4 : 3, ranks, seed);
        const Tensor bias = normal({3}, {.seed = seed});
        const Sum early = ragged_terms(a, b, 2 * ranks, group.rank()).partial_over(group) +
                          Sum(broadcast_to(bias, {4, 3}));  // It counts once.
        const Sum late = ragged_terms(a, b, 2 * ranks, ranks + group.rank()).partial_over(group);
        const ReduceScatterOptions options{.axis = axis, .sizes = sizes};
        const Sum total =
            reduce_scatter(early, group, options) + reduce_scatter(late, group, options);
        CHECK(same_bits(total.round(DType::f32),
                        split(exact_matmul(a, b, DType::f32, bias), axis, sizes)[group.rank()]));
      }
    });
  }
}

TEST_CASE("a Sum that is passed down a chain gathers every rank's terms exactly") {
  on_ranks(3, [](const Group& chain) {
    for (const std::string& kind : data_kinds()) {
      CAPTURE(kind);
      const auto [a, b] = hard_operands(kind, {4, 30, 3}, DType::f32, 2);
      Sum total = ragged_terms(a, b, 3, chain.rank());
      if (chain.rank() > 0) total += receive_sum(chain, chain.rank() - 1);
      if (chain.rank() < 2) send(total, chain, chain.rank() + 1);
      if (chain.rank() == 2)
        CHECK(same_bits(total.round(DType::f32), exact_matmul(a, b, DType::f32)));
    }
  });
}

TEST_CASE("a Sum with no terms, no elements or a lone -0 arrives as it left") {
  on_ranks(2, [](const Group& pair) {
    for (const Sum& x : {Sum::zero({2, 3}), Sum(ones({0, 3})), Sum(full({}, 3)),
                         Sum::rounded(full({2}, -0.0, DType::bf16))}) {
      if (pair.is_main()) {
        send(x, pair, 1);
      } else {
        CHECK(same_bits(receive_sum(pair, 0).round(DType::f32), x.round(DType::f32)));
      }
    }
  });
}

TEST_CASE("an all-to-all moves the unrounded pieces of Sums of any kind") {
  for (const int ranks : {1, 2, 4}) {
    on_ranks(ranks, [&](const Group& group) {
      for (const std::string& kind : data_kinds()) {
        INFO(ranks, " ranks, ", kind);
        // Rank 1 has no rows at all. Half of each product travels, and half is added on arrival.
        const auto rows = [](int rank) { return rank == 1 ? 0 : 3 + rank; };
        const auto sizes = [&](int rank) { return ragged_sizes(rows(rank), ranks, rank); };
        const auto operands = hard_operands(kind, {6, 20, 2}, DType::f32, 3);
        const Tensor& a = operands.first;
        const Tensor& b = operands.second;
        const auto own = [&](int rank) { return slice(a, 0, {0, rows(rank)}); };
        std::vector<Tensor> pieces(ranks);
        for (int rank = 0; rank < ranks; ++rank)
          pieces[rank] = split(own(rank), 0, sizes(rank))[group.rank()];
        const Tensor arriving = concatenate(pieces, 0);
        const auto half = [](const Tensor& left, const Tensor& right, Range k) {
          return Sum::matmul(slice(left, 1, k), slice(right, 0, k));
        };
        const Sum moved =
            all_to_all(half(own(group.rank()), b, {0, 9}), group, {.sizes = sizes(group.rank())});
        CHECK(same_bits((moved + half(arriving, b, {9, 20})).round(DType::f32),
                        exact_matmul(arriving, b, DType::f32)));
      }
    });
  }
}

TEST_CASE("an all-to-all joins rounded, unrounded and empty Sums along any axis") {
  on_ranks(3, [](const Group& group) {
    const Tensor x = cast(normal({2, 3}, {.seed = 1}), DType::bf16);
    const std::vector<Sum> sums{Sum::rounded(x), Sum(x) + Sum(x), Sum::zero({2, 3})};
    const Tensor column = slice(x, 1, {group.rank(), group.rank() + 1});
    CHECK(same_bits(all_to_all(sums[group.rank()], group, {.axis = 1}).round(DType::bf16),
                    concatenate({column, column * 2, zeros({2, 1}, DType::bf16)}, 1)));
  });
}

TEST_CASE("a travelling Sum stays partial over a crossing group") {
  on_ranks(4, [](const Group& world) {
    const Group across = world.split(world.rank() / 2);
    const Group down = world.split(world.rank() % 2);
    const auto [a, b] = hard_operands("cancelling", {2, 30, 3}, DType::f32, 4);
    const Tensor bias = normal({3}, {.seed = 1});
    const Sum once(broadcast_to(bias, {2, 3}));
    const Tensor mine =
        slice(exact_matmul(a, b, DType::f32, bias), 0, {across.rank(), across.rank() + 1});

    const Sum quarter = ragged_terms(a, b, 4, world.rank()).partial_over(down).partial_over(across);
    CHECK(same_bits(reduce_scatter((quarter + once).folded(), across).round(DType::f32), mine));
    const Sum half = ragged_terms(a, b, 2, down.rank()).partial_over(down);
    CHECK(
        same_bits(all_to_all(half + once, across).round(DType::f32), concatenate({mine, mine}, 0)));
  });
}

TEST_CASE("Sums that cannot travel are refused") {
  on_ranks(2, [](const Group& pair) {
    const Sum partial = Sum(ones({2})).partial_over(pair);
    CHECK_REFUSES(all_to_all(partial, pair), "use reduce_scatter");
    CHECK_REFUSES(send(partial, pair, 1 - pair.rank()), "terms on other ranks");
    CHECK_REFUSES(reduce_scatter(partial, pair, {.op = ReduceOp::max}), "can only be added");
    CHECK_REFUSES(reduce_scatter(partial, pair, {.algorithm = Algorithm::ring}), "exactly");
  });
  CHECK_THROWS_AS(run_ranks(2,
                            [](const Group& pair) {
                              (void)reduce_scatter(Sum(ones({2, 1 + pair.rank()})), pair);
                            }),
                  CommError);
}

}  // namespace
}  // namespace goldshard::test
