// The ranks' shards and copies of a weight must take the step that the one dense weight takes.

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a shard that was not used decays if another shard was") {
  for (const bool declared : {true, false}) {
    const auto program = [=](const Group& g) {
      const Parameter w = shard_of(Parameter("w", ones({6})), g, 0, shard_ranges(6, g));
      const Parameter idle = shard_of(Parameter("idle", ones({6})), g, 0, shard_ranges(6, g));
      Optimizer optimizer({w, idle}, declared ? ParallelGroups{.tensor = g} : ParallelGroups{},
                          Sgd{.lr = 0.5, .weight_decay = 0.25});
      if (g.is_main()) backward(sum(slice(w, 0, {0, 1})));
      (void)optimizer.step();
      return std::pair{w.master(), idle.master()};
    };
    for (const int ranks : {1, 2, 3}) {
      std::vector<Tensor> shards;
      for (const auto& [w, idle] : run_ranks(ranks, program)) {
        shards.push_back(w);
        CHECK(all(equal(idle, 1)));
      }
      CHECK(same_bits(concatenate(shards, 0),
                      Tensor({6}, {0.375, 0.875, 0.875, 0.875, 0.875, 0.875})));
    }
  }
}

// Each rank has `counts[rank]` samples, whose gradients are all 1.
std::vector<double> step_with(const std::vector<std::int64_t>& counts, std::int64_t weight_factor,
                              Group ParallelGroups::*role) {
  return run_ranks(static_cast<int>(counts.size()), [&](const Group& g) {
    const Parameter w("w", ones({1}), {.summed_over = {g}, .equal_terms = EqualTerms::add});
    ParallelGroups groups;
    if (role != nullptr) groups.*role = g;
    Optimizer optimizer({w}, groups, Sgd{.lr = 1});
    backward(sum(w * constant(ones({counts[g.rank()]}))));
    (void)optimizer.step({.local_weight = weight_factor * counts[g.rank()]});
    return w.master().item();
  });
}

TEST_CASE("unequal weights in a group that is not declared as the data group are refused") {
  for (const auto role : {&ParallelGroups::tensor, decltype(&ParallelGroups::data){}}) {
    CHECK_REFUSES(step_with({1, 3}, 1, role), "ParallelGroups{.data = group}");
    CHECK_REFUSES(step_with({2, 2, 0}, 1, role), "ParallelGroups{.data = group}");
  }
}

TEST_CASE("weights add over the data group, and not over ranks that share their samples") {
  CHECK(step_with({1, 3}, 1, &ParallelGroups::data) == std::vector<double>{0, 0});
  CHECK(step_with({0, 4, 4}, 1, &ParallelGroups::data) == std::vector<double>{0, 0, 0});
  // As under sequence parallelism: each rank has half of the tokens, and passes the count of all.
  CHECK(step_with({2, 2}, 2, &ParallelGroups::tensor) == std::vector<double>{0, 0});
  CHECK_REFUSES(step_with({2, 2}, 2, nullptr), "cannot tell whether to add the local weights");
}

TEST_CASE("an optimizer without a loss scale refuses a state that has one") {
  const Parameter w("w", ones({1}));
  Optimizer optimizer({w}, Sgd{.lr = 1});
  OptimizerState state = optimizer.state();
  state.loss_scale = 1024;
  CHECK_REFUSES(optimizer.load_state(state), "loss scale of 1024");
  backward(sum(w));
  (void)optimizer.step();
  CHECK(w.master().item() == 0);
}

}  // namespace
}  // namespace goldshard::test
