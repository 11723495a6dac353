#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/tensor/sum.hpp>

#include "support/checks.hpp"
#include "support/oracle.hpp"

namespace goldshard::test {
namespace {

// This rank's part of a times b, when the ranks hold `sizes` of the steps between them.
Sum share_of(const Tensor& a, const Tensor& b, const Shape& sizes, int rank) {
  const Range steps = range_of(sizes, rank);
  return Sum::matmul(slice(a, 1, steps), slice(b, 0, steps));
}

TEST_CASE("among many ranks a small sum goes through a few, and is still exact") {
  constexpr int ranks = 18;
  for (const std::string& kind : data_kinds()) {
    for (const std::int64_t rows : {5, 1700}) {  // One such rank, and two.
      if (rows > 5 && kind != data_kinds().front()) continue;
      INFO(kind, " on ", rows, " rows");
      const auto operands = hard_operands(kind, {rows, 40, 20}, DType::f32, 7);
      const Tensor expected = exact_matmul(operands.first, operands.second, DType::f32);
      const Shape steps = ragged_sizes(operands.first.size(1), ranks, 3);
      const Shape parts = ragged_sizes(20, ranks, 4);
      const auto run_rank = [&](const Group& group) {
        const Sum sum =
            share_of(operands.first, operands.second, steps, group.rank()).partial_over(group);
        return std::vector{sum.round(DType::f32), sum.round_scattered(DType::f32, group, 1, parts)};
      };
      for (int rank = 0; const auto& results : run_ranks(ranks, run_rank)) {
        CHECK(same_bits(results[0], expected));
        CHECK(same_bits(results[1], slice(expected, 1, range_of(parts, rank++))));
      }
    }
  }
}

TEST_CASE("among many ranks, one that rounds another sum is an error and no hang") {
  for (const int odd : {0, 11}) {
    for (const std::int64_t size : {4, 1 << 16, 1 << 19}) {
      const auto run_rank = [&](const Group& group) {
        return Sum(ones({group.rank() == odd ? size : 3})).partial_over(group).round(DType::f32);
      };
      CHECK_THROWS_AS((void)run_ranks(18, run_rank), CommError);
    }
  }
}

TEST_CASE("a sum whose terms lie on several ranks is still the exact sum") {
  std::uint64_t seed = 0;
  for (const std::string& kind : data_kinds()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      for (const int ranks : {2, 3, 7}) {
        INFO(kind, " ", to_string(dtype), " on ", ranks);
        const auto operands = hard_operands(kind, {6, 22 + ranks, 5}, dtype, ++seed);
        const Tensor& a = operands.first;
        const Tensor& b = operands.second;
        const Tensor bias = cast(normal({5}, {.seed = seed}), dtype);
        const Shape sizes = ragged_sizes(a.size(1), ranks, seed);
        const std::vector<Tensor> expected{exact_matmul(a, b, dtype, bias),
                                           exact_matmul(a, b, DType::f32),
                                           exact_row_sums(a, dtype, 3)};
        const auto run_rank = [&](const Group& group) {
          const Sum product = share_of(a, b, sizes, group.rank()).partial_over(group);
          const Sum rows = Sum::over(slice(a, 1, range_of(sizes, group.rank())), {1});
          return std::vector{(product + Sum(broadcast_to(bias, {6, 5}))).round(dtype),
                             product.round(DType::f32),
                             rows.partial_over(group).round(dtype, {.divisor = 3})};
        };
        for (const auto& results : run_ranks(ranks, run_rank)) {
          for (int i = 0; i < 3; ++i) CHECK(same_bits(results[i], expected[i]));
        }
      }
    }
  }
}

TEST_CASE("a reduce-scatter gives each rank its slice of the exact sum, on any axis") {
  const auto operands = hard_operands("cancelling", {12, 9, 5}, DType::f32, 1);
  const Shape shape{3, 4, 5};
  const Tensor expected = reshape(exact_matmul(operands.first, operands.second, DType::f32), shape);
  for (int axis = 0; axis < 3; ++axis) {
    const Shape kept = ragged_sizes(shape[axis], 4, axis);
    const auto pieces = run_ranks(4, [&](const Group& group) {
      const Sum sum = share_of(operands.first, operands.second, {4, 0, 2, 3}, group.rank());
      return sum.reshape(shape).partial_over(group).round_scattered(DType::f32, group, axis, kept);
    });
    for (int rank = 0; rank < 4; ++rank)
      CHECK(same_bits(pieces[rank], slice(expected, axis, range_of(kept, rank))));
  }
}

TEST_CASE("large sums over two crossing groups count each term once") {
  // Large enough for several messages, and for several batches of exact totals.
  for (const Shape& mkn : {Shape{2300, 7, 420}, Shape{90, 6, 200}}) {
    const auto operands = hard_operands(mkn[1] == 7 ? "normal" : "cancelling", mkn, DType::f32, 2);
    const Tensor& a = operands.first;
    const Tensor& b = operands.second;
    const Tensor expected = matmul(concatenate({a, a}, 1), concatenate({b, b}, 0));
    const auto run_rank = [&](const Group& world) {
      const Group row = world.split(world.rank() / 2);
      const Group column = world.split(world.rank() % 2);
      const Sum everywhere = share_of(a, b, balanced_sizes(mkn[1], 4), world.rank());
      const Sum by_column = share_of(a, b, balanced_sizes(mkn[1], 2), column.rank());
      return (everywhere.partial_over(row).partial_over(column) + by_column.partial_over(column))
          .round(DType::f32);
    };
    for (const Tensor& total : run_ranks(4, run_rank)) CHECK(same_bits(total, expected));
  }
}

TEST_CASE("ordinary reductions round each share first") {
  const auto add = [](const Group& group) {
    const Tensor mine = group.is_main() ? Tensor({2}, {1, 0x1p-24}) : Tensor({1}, {0x1p-24});
    return Sum::over(mine, {0}).partial_over(group).round(DType::f32).item();
  };
  CHECK(run_ranks(2, add)[1] == 1 + 0x1p-23);
  CHECK(run_ranks(2, add, {.reduction = Reduction::rounded})[1] == 1);
}

TEST_CASE("ranks that mean different sums get an error") {
  const auto differ = [](const Group& group) {
    (void)Sum(ones({2})).partial_over(group).round(DType::f32, {.divisor = 1 + group.rank()});
  };
  CHECK_THROWS_AS(run_ranks(2, differ), CommError);
  const auto nested = [](const Group& world) {
    (void)Sum(ones({2}))
        .partial_over(world)
        .partial_over(world.split(world.rank() / 2))
        .round(DType::f32);
  };
  CHECK_REFUSES(run_ranks(4, nested), "must cross like the axes of a mesh");
}

TEST_CASE("ranks whose sums lie on different groups get an error, and never a wrong total") {
  // Only the first row adds across itself. The sizes take each way of sharing out the work.
  const auto add = [](std::int64_t size, bool scattered) {
    return run_ranks(6, [=](const Group& world) {
      const Group row = world.split(world.rank() / 2);
      const Group column = world.split(world.rank() % 2);
      const Sum mine(ones({size}));
      const Sum all = (column.is_main() ? mine.partial_over(row) : mine).partial_over(column);
      return scattered ? all.round_scattered(DType::f32, column, 0, balanced_sizes(size, 3))
                       : all.round(DType::f32);
    });
  };
  for (const Tensor& total : add(3, false)) CHECK(same_bits(total, full({3}, 4)));
  const doctest::Contains words("another group");
  CHECK_THROWS_WITH_AS(add(3, true), words, CommError);
  CHECK_THROWS_WITH_AS(add(12000, false), words, CommError);
  CHECK_THROWS_WITH_AS(add(20000, false), words, CommError);
}

}  // namespace
}  // namespace goldshard::test
