// Sequence parallelism: between the sharded layers, a rank keeps only its share of the positions.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

struct Outcome {
  Tensor y, dx, dgain;
  std::string calls;
  std::int64_t sent_bytes;
};

// y = x + mlp(norm(x)), forward and backward, for x [positions, features].
Outcome block(const Group& group) {
  const ColumnParallelLinear column(Linear("up", 32, 128), group);
  const RowParallelLinear row(Linear("down", 128, 32), group, {.sequence_axis = 0});
  const Parameter gain("gain", normal({32}, {.name = "gain"}), {.summed_over = {group}});
  const Slice mine = Slice({16, 32}).with(0, shard_ranges(16, group));
  std::string calls;
  const CommObserver observer(group, [&](const CommEvent& call) { calls += " " + call.name; });

  const Variable x(normal(mine, {.name = "x"}));                         // [4, 32]
  const Variable all = gather_from_region(rms_norm(x, gain), group, 0);  // [16, 32]
  const Variable y = x + row(gelu(column(all)));                         // [4, 32]
  calls += "\nbackward:";
  backward(y, normal(mine, {.name = "dy"}));

  const std::int64_t sent_bytes = group.traffic().sent_bytes;
  calls += "\nthe gain:";
  const Tensor dgain = gain.grad();
  return {y.value(), x.grad(), dgain, calls, sent_bytes};
}

int main() {
  const Outcome dense = block(Group());
  const std::vector<Outcome> ranks = run_ranks(4, block);

  std::cout << "forward:" << ranks[1].calls << '\n';
  claim("rank 1 has positions 4 to 7 of y", same_bits(ranks[1].y, slice(dense.y, 0, {4, 8})));
  claim("and of the gradient of x", same_bits(ranks[1].dx, slice(dense.dx, 0, {4, 8})));
  claim("the gain's gradient takes in all positions", same_bits(ranks[1].dgain, dense.dgain));
  const std::int64_t one_all_reduce = 2 * dense.y.byte_count() * 3 / 4;
  claim("both passes together cost two all-reduces", ranks[1].sent_bytes == 2 * one_all_reduce);
}
