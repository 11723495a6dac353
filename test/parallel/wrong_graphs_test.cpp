// Graphs that cannot give the dense gradient must throw, in strict mode or not.

#include <functional>

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"

namespace goldshard::test {
namespace {

using doctest::Contains;
using Program = std::function<void(const Group&)>;

ColumnParallelLinear column(const std::string& name, double value, const Group& group) {
  return {Linear(Parameter(name, full({6, 1}, value))), group};
}

RowParallelLinear row(const Group& group) {
  return {Linear(Parameter("row", ones({1, 6}))), group};
}

void check_refused(const char* words, const Program& program) {
  CHECK_NOTHROW(program(Group()));
  for (const int ranks : {2, 3, 6}) CHECK_REFUSES(run_ranks(ranks, program), words);
}

TEST_CASE("a gradient that would count once for each rank is refused") {
  const char* words = "once for each rank";
  using Op = Variable (*)(const Variable&);
  for (const Op op : {Op{[](const Variable& x) { return x * 1.0; }}, Op{tanh}, Op{softmax}}) {
    check_refused(words, [=](const Group& g) {
      backward(sum(column("w", 1, g)(op(copy_to_region(Variable(ones({1, 1})), g)))));
    });
  }
  check_refused(words, [](const Group& g) {
    backward(sum(scatter_to_region(copy_to_region(Variable(ones({6})), g), g, 0)));
  });
  check_refused(words, [](const Group& g) {  // A residual connection from inside the region.
    const Variable x = copy_to_region(Variable(ones({1, 1})), g);
    backward(sum(x + row(g)(column("w", 1, g)(x))));
  });
  check_refused(words, [](const Group& g) {  // summed_over is a copy too.
    const Parameter gain("gain", ones({1, 1}), {.summed_over = {g}});
    backward(sum(column("w", 1, g)(tanh(gain))));
  });
}

TEST_CASE("a gradient that would lack the other ranks' parts is refused") {
  check_refused("put a copy_to_region before it", [](const Group& g) {
    const Variable whole = row(g)(column("w", 1, g)(Variable(ones({1, 1}))));
    const Parameter weight = shard_of(Parameter("v", ones({6, 1})), g, 0, shard_ranges(6, g));
    backward(sum(linear(whole, weight)));
  });
}

TEST_CASE("a copy of a copy, or of a view of one, counts once") {
  const auto program = [](const Group& g) {
    const Variable x(ones({1, 1}));
    backward(sum(column("w", 1, g)(transpose(copy_to_region(x, g)))));
    return x.grad().item();
  };
  for (const double gradient : run_ranks(3, program)) CHECK(gradient == 6);
}

// Odd ranks make two tensors in the other order, and `use` then takes both into the region.
std::vector<double> out_of_order(
    const Group& g, double second,
    const std::function<Variable(const Variable&, const Variable&)>& use) {
  const std::vector inputs{Variable(ones({6, 1})), Variable(full({6, 1}, second))};
  std::vector<Variable> made = inputs;
  for (const int i : {g.rank() % 2, 1 - g.rank() % 2}) made[i] = inputs[i] * 1.0;
  backward(sum(use(made[0], made[1])));
  return {sum(inputs[0].grad()).item(), sum(inputs[1].grad()).item()};
}

void check_right_or_stopped(const std::function<std::vector<double>(const Group&)>& program) {
  const std::vector<double> dense = program(Group());
  REQUIRE(dense[0] != dense[1]);
  for (const int ranks : {2, 3}) {
    try {
      for (const std::vector<double>& gradients : run_ranks(ranks, program))
        CHECK(gradients == dense);
    } catch (const CommError& error) {
      CHECK(error.what() == Contains("order"));
    }
  }
}

TEST_CASE("ranks never add the gradients of different tensors, even of equal ones") {
  for (const double second : {1, 2}) {
    CAPTURE(second);
    check_right_or_stopped([=](const Group& g) {
      return out_of_order(g, second, [&](const Variable& a, const Variable& b) {
        const Variable first = column("p", 1, g)(a);
        return first + column("q", 10, g)(b);
      });
    });
  }
}

TEST_CASE("ranks never gather the gradients of different tensors") {
  check_right_or_stopped([](const Group& g) {
    const std::vector inputs{Variable(ones({6})), Variable(full({6}, 2))};
    std::vector<Variable> parts = inputs;
    for (const int i : {g.rank() % 2, 1 - g.rank() % 2})
      parts[i] = scatter_to_region(inputs[i], g, 0);
    backward(sum(parts[0] + 10 * parts[1]));
    return std::vector{sum(inputs[0].grad()).item(), sum(inputs[1].grad()).item()};
  });
}

}  // namespace
}  // namespace goldshard::test
