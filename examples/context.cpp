// Context parallelism: a rank holds some positions of the sequence, in attention too.
#include <cstdint>
#include <iostream>
#include <set>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

constexpr std::int64_t length = 16;

struct Outcome {
  Slice mine;
  Tensor y, dk;
};

// Causal attention with rotary positions, forward and backward.
Outcome attend(const Group& group, ContextOrder order) {
  const ContextSplit context(length, group, order);
  const Slice mine = Slice({1, length, 2, 8}).with(1, context.positions());  // [B, T, heads, D]
  const Variable q(normal(mine, {.name = "q"}));
  const Variable k(normal(mine, {.name = "k"}));
  const Variable v(normal(mine, {.name = "v"}));

  const RotaryOptions places{.positions = context.own(reshape(arange(length), {1, length}))};
  const Tensor angles = rotary_frequencies(8);
  const Variable y = context.attention(rotary(q, angles, places), rotary(k, angles, places), v);
  backward(y, normal(mine, {.name = "dy"}));
  return {mine, y.value(), k.grad()};
}

// Returns the different numbers of scores that the ranks need.
std::set<std::int64_t> show(const std::string& name, ContextOrder order) {
  const Outcome dense = attend(Group(), order);
  std::set<std::int64_t> loads;
  bool is_dense = true;
  std::cout << name << '\n';
  for (const Outcome& rank : run_ranks(4, [&](const Group& g) { return attend(g, order); })) {
    std::int64_t scores = 0;
    std::cout << "  positions";
    for (const Range range : rank.mine.ranges(1)) {
      std::cout << ' ' << range.begin << ':' << range.end;
      for (std::int64_t query = range.begin; query < range.end; ++query) scores += query + 1;
    }
    std::cout << " need " << scores << " scores for each head\n";
    loads.insert(scores);
    is_dense = is_dense && same_bits(rank.y, slice(dense.y, rank.mine)) &&
               same_bits(rank.dk, slice(dense.dk, rank.mine));
  }
  claim("the output and the keys' gradient are the dense ones", is_dense);
  return loads;
}

int main() {
  show("contiguous", ContextOrder::contiguous);
  claim("zigzag gives all ranks the same work", show("zigzag", ContextOrder::zigzag).size() == 1);
}
