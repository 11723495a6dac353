#include <cmath>
#include <limits>

#include "comm/plain_all_reduce.hpp"
#include "comm/support.hpp"

namespace goldshard {
namespace {

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

// Normal values, scaled by powers of two from all over the dtype's range.
Tensor wide_range(const Shape& shape, DType dtype) {
  const int reach = dtype == DType::f16 ? 10 : 60;
  std::vector<double> values = normal(shape, {.seed = 1}).to_vector();
  const std::vector<int> exponents =
      random_integers(shape, 2 * reach, {.seed = 2}).to_vector<int>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = std::ldexp(values[i], exponents[i] - reach);
  }
  return {shape, values, dtype};
}

// Adds the ranks' rows of `all` in the given order, rounding to its dtype at every step.
Tensor add_in_order(const Tensor& all, const std::vector<int>& order) {
  Tensor total = row(all, order[0]);
  for (std::size_t i = 1; i < order.size(); ++i) total = total + row(all, order[i]);
  return total;
}

TEST_CASE("exact sums and averages equal the dense ones, for small and large tensors") {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int ranks : {1, 2, 3, 4, 7}) {
      for (const std::int64_t length : {0, 1, 5, 12001}) {
        INFO(to_string(dtype), ", ", ranks, " ranks, length ", length);
        const Tensor all = wide_range({ranks, length}, dtype);
        check_all_reduce(all, {}, sum(all, 0));
        check_all_reduce(all, {.op = ReduceOp::avg}, mean(all, 0));
      }
    }
  }
}

TEST_CASE("the fast exact all-reduce has the plain one's bits, special values included") {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int ranks : {2, 3, 7}) {
      const Shape shape{ranks, 9000};
      const Tensor special({6}, {0, -0.0, -0.0, inf, -inf, nan}, dtype);
      const Tensor all = concatenate({wide_range(shape, dtype), cast(normal(shape, {}), dtype),
                                      take(special, 0, random_integers(shape, 6, {}))},
                                     1);
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg}) {
        const auto plain = [&](const Group& world) {
          return plain_all_reduce(row(all, world.rank()), world, op == ReduceOp::avg ? ranks : 1);
        };
        check_all_reduce(all, {.op = op}, run_ranks(ranks, plain)[0]);
      }
    }
  }
}

TEST_CASE("an exact sum survives cancellation, overflow on the way, and near ties") {
  const Tensor all({3, 4}, {1e30, 3e38, 1, 1,           //
                            1, 3e38, 0x1p-24, 0x1p-24,  //
                            -1e30, -3e38, 0x1p-100, -0x1p-100});
  check_all_reduce(all, {}, Tensor({4}, {1, 3e38, 1 + 0x1p-23, 1}));
  check_all_reduce(Tensor({2}, {3e38, 3e38}), {.op = ReduceOp::avg}, full({}, 3e38));
}

TEST_CASE("whole blocks stay exact as their terms spread past what f64 can hold") {
  for (int gap = 20; gap < 60; ++gap) {
    CAPTURE(gap);
    // The large terms cancel, so any bit of the small one that was lost on the way shows.
    const double small = std::ldexp(1 + 0x1p-23, -gap);
    const Tensor terms({5, 1}, {1.75, 1.75, small, -1.75, -1.75});
    check_all_reduce(broadcast_to(terms, {5, 1024}), {}, full({1024}, small));
  }
  for (const double x : {-0.0, inf, nan, 0x1p-149}) {
    check_all_reduce(full({3, 512}, x), {.op = ReduceOp::avg}, full({512}, x));
  }
}

TEST_CASE("zeros, infinities and NaN follow IEEE under every algorithm") {
  const Tensor all({3, 6}, {-0.0, -0.0, 1, inf, inf, nan,  //
                            -0.0, 0.0, -1, 1, -inf, 1,     //
                            -0.0, -0.0, -0.0, 2, 1, 2});
  for (const Algorithm algorithm : all_algorithms) {
    INFO(to_string(algorithm));
    const Tensor total({6}, {-0.0, 0, 0, inf, nan, nan});
    check_all_reduce(all, {ReduceOp::sum, algorithm}, total);
    check_all_reduce(all, {ReduceOp::avg, algorithm}, total);
    check_all_reduce(all, {ReduceOp::min, algorithm}, Tensor({6}, {-0.0, -0.0, -1, 1, -inf, nan}));
    check_all_reduce(all, {ReduceOp::max, algorithm}, Tensor({6}, {-0.0, 0, 1, inf, inf, nan}));
  }
}

TEST_CASE("256 + 1 + 1 + 2 in bf16 depends on the order, unless it is exact") {
  const Tensor all = broadcast_to(Tensor({4, 1}, {256, 1, 1, 2}, DType::bf16), {4, 4});
  const auto bf16 = [](const std::vector<double>& x) { return Tensor({4}, x, DType::bf16); };
  check_all_reduce(all, {}, bf16({260, 260, 260, 260}));
  check_all_reduce(all, {.algorithm = Algorithm::one_shot}, bf16({260, 260, 260, 260}));
  // Element 0 is added as 1, 1, 2, 256, and element 3 in rank order.
  check_all_reduce(all, {.algorithm = Algorithm::ring}, bf16({260, 260, 260, 258}));
}

TEST_CASE("each algorithm adds in its documented order") {
  const Tensor all = normal({5, 5, 200}, {.seed = 3});  // Rank, chunk, element.
  std::vector<Tensor> ring;
  std::vector<Tensor> two_shot;
  for (int c = 0; c < 5; ++c) {
    ring.push_back(
        row(add_in_order(all, {(c + 1) % 5, (c + 2) % 5, (c + 3) % 5, (c + 4) % 5, c}), c));
    two_shot.push_back(
        row(add_in_order(all, {c, (c + 1) % 5, (c + 2) % 5, (c + 3) % 5, (c + 4) % 5}), c));
  }
  check_all_reduce(all, {.algorithm = Algorithm::ring}, stack(ring));
  check_all_reduce(all, {.algorithm = Algorithm::two_shot}, stack(two_shot));
  check_all_reduce(all, {.algorithm = Algorithm::one_shot}, add_in_order(all, {0, 1, 2, 3, 4}));
  check_all_reduce(all, {.algorithm = Algorithm::tree},
                   add_in_order(all, {0, 1}) + add_in_order(all, {2, 3}) + row(all, 4));
  CHECK_FALSE(same_bits(stack(ring), sum(all, 0)));

  run_ranks(5, [&](const Group& world) {
    const Tensor x = row(all, world.rank());
    const Group rounded = world.with_reduction(Reduction::rounded);
    CHECK(same_bits(all_reduce(x, rounded), stack(ring)));
    CHECK(same_bits(Sum(x).partial_over(rounded).round(DType::f32), stack(ring)));
    CHECK(same_bits(row(reduce_scatter(x, rounded), 0), ring[world.rank()]));
    if (const auto total = reduce(x, rounded, {.root = 2})) {
      CHECK(same_bits(*total, add_in_order(all, {3, 4, 0, 1, 2})));
    }
  });
}

TEST_CASE("products and f64 sums run in rank order") {
  const Tensor all = normal({3, 9000}, {.seed = 4});
  check_all_reduce(all, {.op = ReduceOp::prod}, row(all, 0) * row(all, 1) * row(all, 2));
  const Tensor wide = cast(all, DType::f64) / 3;
  check_all_reduce(wide, {}, add_in_order(wide, {0, 1, 2}));
}

TEST_CASE("integers wrap, and their average truncates") {
  const auto i32 = [](Shape shape, const std::vector<int>& x) {
    return Tensor::from_vector(std::move(shape), x);
  };
  for (const Algorithm algorithm : all_algorithms) {
    check_all_reduce(i32({2, 3}, {1, -1, 7, 2, -2, 8}), {ReduceOp::avg, algorithm},
                     i32({3}, {1, -1, 7}));
    check_all_reduce(full({2}, 100, DType::i8), {ReduceOp::sum, algorithm},
                     full({}, -56, DType::i8));
  }
  const std::vector<std::uint64_t> large{(1ULL << 63) + 1, 5};
  check_all_reduce(Tensor::from_vector({2}, large), {.op = ReduceOp::avg},
                   Tensor::from_vector<std::uint64_t>({}, {(1ULL << 62) + 3}));
}

TEST_CASE("booleans reduce to any or all") {
  const Tensor all({2, 3}, {0, 0, 1, 0, 1, 1}, DType::boolean);
  check_all_reduce(all, {}, row(all, 1));
  check_all_reduce(all, {.op = ReduceOp::min}, row(all, 0));
  CHECK_THROWS_AS((void)all_reduce(all, Group(), {.op = ReduceOp::avg}), InputError);
}

TEST_CASE("a view is reduced by its own elements") {
  run_ranks(2, [](const Group& world) {
    const Tensor x = Tensor({2, 2}, {1, 2, 3, 4}) * (world.is_main() ? 1 : 10);
    for (const Algorithm algorithm : all_algorithms) {
      CHECK(same_bits(all_reduce(slice(x, 1, {0, 1}), world, {.algorithm = algorithm}),
                      Tensor({2, 1}, {11, 33})));
    }
  });
}

TEST_CASE("threads have no vendor algorithm") {
  const auto program = [](const Group& world) {
    (void)all_reduce(ones({1}), world, {.algorithm = Algorithm::vendor});
  };
  CHECK_THROWS_WITH_AS(run_ranks(2, program), Contains("no sum of f32 of its own"), InputError);
}

}  // namespace
}  // namespace goldshard
