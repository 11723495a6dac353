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
  check_refused(words, [](const Group& g) {  // The same, through a layer.
    const Variable x = copy_to_region(Variable(ones({1, 1})), g);
    backward(sum(row(g)(column("w", 1, g)(x)) + Linear("skip", 1, 1)(x)));
  });
  check_refused(words, [](const Group& g) {  // The second copy is over a part of the group.
    const Variable x = copy_to_region(Variable(ones({1, 1})), g);
    backward(sum(column("w", 1, g.split(g.rank() / 3))(tanh(x))));
  });
  check_refused(words, [](const Group& g) {  // summed_over is a copy too.
    const Parameter gain("gain", ones({1, 1}), {.summed_over = {g}});
    backward(sum(column("w", 1, g)(tanh(gain))));
  });
}

Variable times_a_shard(const Variable& x, const Group& g) {
  return sum(linear(x, shard_of(Parameter("v", ones({6, 1})), g, 0, shard_ranges(6, g))));
}

TEST_CASE("a gradient that would lack the other ranks' parts is refused") {
  const char* words = "put a copy_to_region before it";
  check_refused(words, [](const Group& g) {
    backward(times_a_shard(row(g)(column("w", 1, g)(Variable(ones({1, 1})))), g));
  });
  check_refused(words, [](const Group& g) {
    const Variable whole = row(g)(column("w", 1, g)(Variable(ones({3, 1}))));
    backward(times_a_shard(slice(whole, 0, {2, 3}), g));
  });
}

TEST_CASE("the incomplete gradient of a frozen weight is refused only if it is asked for") {
  const auto program = [](const Group& g) {
    const VocabParallelEmbedding frozen(Embedding("frozen", 6, 1), g);
    backward(times_a_shard(frozen(arange(3)), g));
    return frozen.parameters()[0];
  };
  CHECK_NOTHROW(run_ranks(3, [&](const Group& g) { (void)program(g); }));
  CHECK_REFUSES(run_ranks(3, [&](const Group& g) { return program(g).grad(); }), "copy_to_region");
}

TEST_CASE("a loss may add a penalty of which each rank has a share") {
  const auto program = [](const Group& g) {
    const Parameter w("w", full({2}, 3), {.summed_over = {g}, .equal_terms = EqualTerms::add});
    const Variable loss = reduce_from_region(sum(w * constant(ones({4 / g.size(), 2}))), g);
    backward(loss + sum(w * w * (0.5 / g.size())));
    return w.grad();
  };
  for (const Tensor& gradient : run_ranks(2, program)) CHECK(same_bits(gradient, full({2}, 7)));
}

TEST_CASE("a missing copy is noticed even if all ranks find the same gradient") {
  check_refused("\"gain\" meets what differs", [](const Group& g) {
    const Parameter gain("gain", ones({1}));
    const Optimizer optimizer({gain}, Sgd{});
    backward(sum(scatter_to_region(constant(ones({6})), g, 0) * gain));
  });
}

TEST_CASE("a replica that some ranks lack or leave unused is refused") {
  for (const bool all_hold_it : {true, false}) {
    check_refused(all_hold_it ? "different gradients" : "rank 0 lacks it", [=](const Group& g) {
      const Parameter gain("gain", ones({1}));
      const bool is_last = g.rank() + 1 == g.size();
      if (is_last) backward(sum(gain));
      (void)Optimizer(Parameters(all_hold_it || is_last ? 1 : 0, gain), {.tensor = g}, Sgd{})
          .step();
    });
  }
}

TEST_CASE("a replica that only one rank's data moves is refused") {
  const auto program = [](const Group& g) {
    const Parameter gain("gain", ones({1}));
    Optimizer optimizer({gain}, ParallelGroups{.tensor = g}, Sgd{});
    backward(sum(relu(gain * constant(full({1}, g.rank() == 0 ? 1 : -1)))));
    (void)optimizer.step();
  };
  check_refused("different gradients", program);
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

TEST_CASE("nor do they in separate calls of backward or grad") {
  for (const double second : {1, 2}) {
    for (const bool swaps_backward : {true, false}) {
      check_right_or_stopped([=](const Group& g) {
        const std::vector inputs{Variable(ones({1, 1})), Variable(full({1, 1}, second))};
        std::vector<Variable> losses;
        for (const int i : {0, 1})
          losses.push_back(
              sum(column("w", 1 + i, g)(swaps_backward ? inputs[i] * 1.0 : inputs[i])));
        std::vector<double> gradients(2);
        for (const int i : {g.rank() % 2, 1 - g.rank() % 2}) backward(losses[i]);
        for (const int i : {g.rank() % 2, 1 - g.rank() % 2}) gradients[i] = inputs[i].grad().item();
        return gradients;
      });
    }
  }
}

TEST_CASE("equal activations may meet weights that each rank names for itself") {
  const auto program = [](const Group& g) {
    const Variable x(ones({1, 1}));
    Variable h = x;
    for (const char* layer : {"a", "b", "c"}) {
      const Parameter expert(layer + std::to_string(g.rank()), zeros({1, 1}));
      h = h + reduce_from_region(linear(copy_to_region(h, g), expert), g);
    }
    backward(sum(h));
    return x.grad().item();
  };
  for (const double gradient : run_ranks(2, program)) CHECK(gradient == 1);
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
