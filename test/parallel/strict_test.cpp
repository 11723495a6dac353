// The conditions of "Your own graphs" in docs/numerics.md, each broken and then mended.

#include <functional>

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"

namespace goldshard::test {
namespace {

using Graph = std::function<Variable(const Variable&, const Group&)>;

constexpr std::int64_t width = 12;

// This rank's columns of a random matrix.
Variable own(const char* name, const Group& g) {
  return constant(normal(Slice({5, width}).with(1, shard_ranges(width, g)), {.name = name}));
}

Variable mine(const Variable& x, const Group& g) {
  return slice(x, 1, shard_ranges(width, g)[0]);
}

Variable column(const Variable& x, const Group& g) {
  return ColumnParallelLinear(Linear("column", width, width), g)(x);
}

Tensor gradient_of(const Graph& graph, const Group& g) {
  const Variable x(normal({5, width}, {.name = "x"}));
  backward(sum(graph(x, g)));
  return x.grad();
}

std::vector<Tensor> on_three_ranks(const Graph& graph, const RunOptions& options) {
  return run_ranks(
      3, [&](const Group& g) { return gradient_of(graph, g); }, options);
}

// Without strict mode the graph is right, though not to the bit.
void check_only_close(const Graph& graph, const char* op, const char* condition) {
  const Tensor dense = gradient_of(graph, Group());
  const Tensor split = on_three_ranks(graph, {})[0];
  CHECK(relative_error(split, dense) < 1e-5);
  CHECK_FALSE(same_bits(split, dense));
  CHECK_REFUSES(on_three_ranks(graph, {.strict = true}), op);
  CHECK_REFUSES(on_three_ranks(graph, {.strict = true}), condition);
}

void check_dense_bits(const Graph& graph) {
  for (const Tensor& split : on_three_ranks(graph, {.strict = true}))
    CHECK(same_bits(split, gradient_of(graph, Group())));
}

TEST_CASE("condition 1: an op that every rank repeats inside the region") {
  const auto split_work = [](const Variable& x, const Group& g) {
    return linear(x, constant(normal(Slice({width, width}).with(0, shard_ranges(width, g)), {})));
  };
  check_only_close([=](auto& x, auto& g) { return split_work(tanh(copy_to_region(x, g)), g); },
                   "tanh", "condition 1");
  check_dense_bits([=](auto& x, auto& g) { return split_work(copy_to_region(tanh(x), g), g); });
}

TEST_CASE("condition 1: a function of a parameter that every micro-batch repeats") {
  const auto program = [](const Group&) {
    const Parameter w("w", normal({width}, {}));
    for (const char* name : {"first", "second"}) backward(sum(own(name, Group()) * exp(w)));
    (void)Optimizer({w}, Sgd{}).step();
  };
  CHECK_REFUSES(run_ranks(1, program, {.strict = true}),
                "from exp, which has the same inputs in two");
}

TEST_CASE("condition 2: a scattered tensor that has another use") {
  const auto both_uses = [](const Variable& part, const Variable& x, const Group& g) {
    return part * own("a", g) + part * own("b", g) + column(x, g);
  };
  check_only_close([=](auto& x, auto& g) { return both_uses(scatter_to_region(x, g, 1), x, g); },
                   "scatter_to_region", "condition 2");
  check_dense_bits(
      [=](auto& x, auto& g) { return both_uses(mine(copy_to_region(x, g), g), x, g); });
}

TEST_CASE("condition 3: a reduction of values that are rounded already") {
  const auto total = [](const Group& g) {
    const Tensor all({4}, {1e8, 1, -1e8, 1});
    return reduce_from_region(sum(Variable(slice(all, 0, shard_ranges(4, g)[0]))), g)
        .value()
        .item();
  };
  CHECK(total(Group()) == 2);
  CHECK(run_ranks(2, total)[0] == 0);
  CHECK_REFUSES(run_ranks(2, total, {.strict = true}), "reduce_from_region adds f32[]");
  CHECK_REFUSES(run_ranks(2, total, {.strict = true}), "condition 3");

  const auto one_addend = [](const Group& g) {
    return reduce_from_region(Variable(full({}, g.rank() == 1 ? 7 : 0)), g).value().item();
  };
  CHECK(run_ranks(3, one_addend, {.strict = true})[0] == 7);
}

TEST_CASE("strict mode refuses Reduction::rounded") {
  const Graph graph = [](auto& x, auto& g) {
    return column(x, g.with_reduction(Reduction::rounded));
  };
  CHECK_REFUSES(on_three_ranks(graph, {.strict = true}), "Reduction::rounded");
}

TEST_CASE("condition 2 holds for slices that are apart, and not for those that overlap") {
  const auto with_rest = [](Range rest) -> Graph {
    return [=](const Variable& x, const Group& g) {
      const Variable part = scatter_to_region(slice(x, 0, {0, 3}), g, 1);
      const Variable a = slice(own("a", g), 0, {0, 3});
      return concatenate({part * a + sin(part), column(slice(x, 0, rest), g)}, 0);
    };
  };
  check_dense_bits(with_rest({3, 5}));
  check_only_close(with_rest({2, 5}), "scatter_to_region", "condition 2");
}

}  // namespace
}  // namespace goldshard::test
