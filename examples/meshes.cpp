// Six ranks as a grid: the batch is split along one axis, and the model along the other.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

std::string members(const Group& group) {
  return to_string(Shape(group.members().begin(), group.members().end()));
}

struct Outcome {
  std::string place;
  Tensor output;
  Shard weight;
};

int main() {
  const Linear up("up", 8, 12);
  const Linear down("down", 12, 8);
  const Tensor x = normal({4, 8}, {.seed = 1});

  const std::vector<Outcome> ranks = run_ranks(6, [&](const Group& world) {
    const Mesh mesh(world, {{"data", 2}, {"model", 3}});
    const ColumnParallelLinear column(up, mesh.group("model"));
    const RowParallelLinear row(down, mesh.group("model"));
    Zero1 optimizer(column.parameters() + row.parameters(), mesh.group("data"), AdamW{});

    const Slice samples = device_slice(x.shape(), mesh, {"data"}, world.rank());
    const Variable y = row(gelu(column(constant(slice(x, samples)))));
    backward(sum(y * y));
    optimizer.step();

    const GlobalArray spread = host_to_global(y.value(), mesh, {"data"});  // [4, 8], in halves.
    const Tensor whole = global_to_host(reshard(spread, replicated()));

    const Parameter& weight = column.local().weight();
    const std::string place = "model " + members(mesh.group("model")) + ", data " +
                              members(mesh.group("data")) + ", x " + to_string(samples) + ", up " +
                              to_string(weight.slice());
    return Outcome{place, whole, {weight.master(), weight.slice()}};
  });

  Optimizer optimizer(up.parameters() + down.parameters(), AdamW{});
  const Variable y = down(gelu(up(constant(x))));
  backward(sum(y * y));
  optimizer.step();

  std::vector<Shard> weight;
  for (const Outcome& rank : ranks) {
    std::cout << "rank " << weight.size() << ": " << rank.place << '\n';
    weight.push_back(rank.weight);
  }
  claim("the output is the dense one", same_bits(ranks[5].output, y.value()));
  claim("so is the updated weight", same_bits(assemble(weight), up.weight().master()));
}
