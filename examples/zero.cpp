// The stages of ZeRO: a rank keeps less and less, says more and more, and gets the same weights.
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

constexpr std::int64_t batch = 1024;
constexpr int micro_batches = 2;

struct Outcome {
  Shard weight;
  std::string calls;
};

template <class Strategy>  // Zero1, Zero2 or Zero3
Outcome train(const Group& group) {
  const Linear layer("layer", 32, 32, {.bias = false});
  Strategy optimizer(layer.parameters(), group, AdamW{});
  const Range mine = balanced_range(batch, group.size(), group.rank());
  const Tensor samples = normal(Slice({batch, 32}).with(0, mine), {.name = "x"});
  const auto forward = [&](const Variable& x) {
    const Gathered whole(layer.parameters());  // Only Zero3 has anything to gather.
    return tanh(layer(x));
  };

  std::string calls;
  const CommObserver observer(group, [&](const CommEvent& call) {
    if (call.shape.size() == 2) calls += " " + call.name;  // The weight, or its gradient.
  });
  for (const Tensor& x : split(samples, 0, balanced_sizes(mine.size(), micro_batches))) {
    calls += "\n  forward:";
    const Variable y = forward(Variable(x));
    calls += "\n  backward:";
    backward(sum(y));
  }
  calls += "\n  update:";
  optimizer.step();
  return {layer.weight().held(), calls};
}

template <class Strategy>
Outcome show(const std::string& name, const Tensor& dense) {
  Outcome rank = run_ranks(4, train<Strategy>)[1];
  std::cout << name << ": rank 1 holds " << rank.weight.slice << rank.calls << '\n';
  claim("that is the dense weight", same_bits(rank.weight.value, slice(dense, rank.weight.slice)));
  return rank;
}

int main() {
  const Tensor dense = train<DataParallel>(Group()).weight.value;
  const auto sends_early = [](const Outcome& rank) {
    return rank.calls.find("reduce_scatter") < rank.calls.find("update");
  };
  const Outcome one = show<Zero1>("Zero1", dense);
  const Outcome two = show<Zero2>("Zero2", dense);
  const Outcome three = show<Zero3>("Zero3", dense);
  claim("from stage 2 on, terms leave before the update",
        !sends_early(one) && sends_early(two) && sends_early(three));
  claim("Zero3 keeps a quarter of the weight", 4 * three.weight.value.numel() == dense.numel());
}
