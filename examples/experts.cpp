// A mixture of six experts on three ranks: tokens travel to their experts and back.
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

constexpr std::int64_t tokens = 12;

struct Outcome {
  Shard y, gradient;
  Tensor chosen, balance;
  std::string calls;
};

Outcome mixture(const Group& world) {
  const ParallelGroups groups =
      make_parallel_groups(world, {.data = world.size(), .expert = world.size()});
  const Linear router("router", 8, 6, {.bias = false});
  const Parameter gate_up("gate_up", normal({6, 2 * 16, 8}, {.name = "gate_up"}));  // [E, Out, In]
  const Parameter down("down", normal({6, 8, 16}, {.name = "down"}));
  const Experts experts(gate_up, down, groups);  // Keeps two of the six.
  const Slice mine = Slice({tokens, 8}).with(0, balanced_range(tokens, world.size(), world.rank()));
  std::string calls;
  const CommObserver observer(world, [&](const CommEvent& call) { calls += " " + call.name; });

  const Variable x(normal(mine, {.name = "x"}));
  const Variable logits = router(x);
  const Routing routing = route(logits, choose_experts(logits.value(), 2));
  const Variable y = experts(x, routing.experts, routing.weights);
  calls += "\nbackward:";
  backward(y, normal(mine, {.name = "dy"}));

  const std::string of_layer = calls;
  BalancingLoss balancing(6);
  balancing.add(routing);
  const Parameter held = experts.parameters()[1];
  return {{y.value(), mine},
          {held.grad(), held.slice()},
          routing.experts,
          balancing.total({groups.data}).loss,
          of_layer};
}

int main() {
  const Outcome dense = mixture(Group());
  const std::vector<Outcome> ranks = run_ranks(3, mixture);

  std::vector<Shard> y;
  std::vector<Shard> gradient;
  for (const Outcome& rank : ranks) {
    const Range held = rank.gradient.slice.ranges(0)[0];
    std::cout << "rank " << y.size() << " holds experts " << held.begin << ':' << held.end
              << ", and its tokens choose " << rank.chosen << '\n';
    y.push_back(rank.y);
    gradient.push_back(rank.gradient);
  }
  std::cout << "tokens for each expert:";
  for (int e = 0; e < 6; ++e)
    std::cout << ' ' << sum(cast(equal(dense.chosen, e), DType::i64)).item();
  std::cout << "\nforward:" << ranks[0].calls << '\n';
  claim("the output is the dense one", same_bits(assemble(y), dense.y.value));
  claim("so are the experts' gradients", same_bits(assemble(gradient), dense.gradient.value));
  claim("so is the balancing loss, " + to_string(dense.balance),
        same_bits(ranks[0].balance, dense.balance));
}
