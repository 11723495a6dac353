// Ranks run the same function on different data, and meet in collectives.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

// Rank 0 has 1, 2, 3; rank 1 has 10, 20, 30; and rank 2 has 100, 200, 300.
Tensor mine(const Group& world) {
  const std::vector<double> scale{1, 10, 100};
  return Tensor({3}, {1, 2, 3}) * scale[world.rank()];
}

// Runs `collective` on three ranks, and prints what each of them gets.
template <class Collective>
std::vector<Tensor> show(const std::string& title, Collective collective) {
  std::vector<Tensor> results = run_ranks(3, collective);
  std::cout << title << '\n';
  for (int rank = 0; rank < 3; ++rank)
    std::cout << "  rank " << rank << ": " << results[rank] << '\n';
  return results;
}

int main() {
  show("to begin with", mine);
  const auto copies = show("broadcast", [](const Group& g) { return broadcast(mine(g), g); });
  const auto stacks = show("all_gather", [](const Group& g) { return all_gather(mine(g), g); });
  const auto totals = show("all_reduce", [](const Group& g) { return all_reduce(mine(g), g); });
  const auto pieces =
      show("reduce_scatter", [](const Group& g) { return reduce_scatter(mine(g), g); });

  claim("a broadcast copies rank 0", same_bits(copies[2], Tensor({3}, {1, 2, 3})));
  claim("an all-reduce adds what an all-gather stacks", same_bits(totals[1], sum(stacks[1], 0)));
  claim("a reduce-scatter's pieces make up an all-reduce",
        same_bits(concatenate(pieces, 0), totals[0]));

  std::string complaint;
  try {
    run_ranks(3, [](const Group& world) {
      const Tensor x = ones({world.rank() == 0 ? 6 : 4});  // A bug: the shapes differ.
      return all_reduce(x, world);
    });
  } catch (const CommError& error) {
    complaint = error.what();
  }
  claim("ranks that disagree get an error:\n" + complaint, !complaint.empty());
}
