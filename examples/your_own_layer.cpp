// A sharded layer of your own, and the test that holds it to the dense one.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <iostream>

#include <goldshard/goldshard.hpp>

using namespace goldshard;

// A low-rank adapter, y = (x Aᵀ) Bᵀ. Every rank has all of A, and some rows of B.
Variable adapter(const Variable& x, const Variable& a, const Variable& b, const Group& group) {
  return linear(copy_to_region(linear(x, a), group), b);
}

// The same without the copy. Forward is still right.
Variable careless(const Variable& x, const Variable& a, const Variable& b, const Group& /*group*/) {
  return linear(linear(x, a), b);
}

struct Outcome {
  Shard y, db;
  Tensor dx, da;
};

// One rank's forward and backward. With a group of one, this is the dense run.
Outcome run(decltype(adapter)* layer, const Group& group) {
  const std::vector<Range> mine = shard_ranges(10, group, {.split = Split::balanced});
  const Slice of_b = Slice({10, 4}).with(0, mine);
  const Slice of_y = Slice({3, 10}).with(1, mine);
  const Variable x(normal({3, 16}, {.name = "x"}));
  const Variable a(normal({4, 16}, {.name = "a"}));
  const Variable b(normal(of_b, {.name = "b"}));
  const Variable y = layer(x, a, b, group);
  backward(y, normal(of_y, {.name = "dy"}));  // Random: all ones would hide a wrong slice.
  return {{y.value(), of_y}, {b.grad(), of_b}, x.grad(), a.grad()};
}

TEST_CASE("the adapter has the dense bits on any number of ranks") {
  const Outcome dense = run(adapter, Group());
  for (const int ranks : {2, 3, 7, 12}) {
    CAPTURE(ranks);
    for (const Outcome& rank : run_ranks(ranks, [](const Group& g) { return run(adapter, g); })) {
      CHECK(same_bits(rank.y.value, slice(dense.y.value, rank.y.slice)));
      CHECK(same_bits(rank.db.value, slice(dense.db.value, rank.db.slice)));
      CHECK(same_bits(rank.dx, dense.dx));
      CHECK(same_bits(rank.da, dense.da));
    }
  }
}

TEST_CASE("the dense adapter has the right derivative") {
  const auto f = [](const std::vector<Variable>& v) { return adapter(v[0], v[1], v[2], Group()); };
  CHECK(check_gradients(f, {normal({3, 16}, {1}), normal({4, 16}, {2}), normal({10, 4}, {3})}));
}

TEST_CASE("the comparison notices a missing copy") {
  const Outcome dense = run(careless, Group());
  const Outcome rank = run_ranks(2, [](const Group& g) { return run(careless, g); })[0];
  CHECK(same_bits(rank.y.value, slice(dense.y.value, rank.y.slice)));
  CHECK_FALSE(same_bits(rank.da, dense.da));
  std::cout << "without the copy, " << same_bits(rank.da, dense.da) << '\n';
}
