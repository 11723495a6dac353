// An op, a layer and two update rules of your own, which train to the unsharded run's bits.
#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"
#include "lion.hpp"
#include "muon.hpp"

using namespace goldshard;

namespace {

// y = max(x, 0)², so dx = dy · 2 max(x, 0).
Variable squared_relu(const Variable& x) {
  const Tensor r = maximum(x.value(), 0);
  return record("squared_relu", r * r, {x},
                [r](const Tensor& dy) { return Gradients{Sum::product(dy, 2 * r)}; });
}

// y = x Wᵀ + x Aᵀ Bᵀ, where W is frozen. Tensor ranks shard the rows of W and B.
struct Lora {
  Lora(const Linear& pretrained, std::int64_t rank, const Group& tensor)
      : base(pretrained, tensor, {.sharding = {.split = Split::balanced}}),
        a("a", pretrained.weight().value().size(1), rank, {.bias = false}),
        b(Linear("b", rank, pretrained.weight().value().size(0), {.bias = false}), tensor,
          {.sharding = {.split = Split::balanced}}) {
    freeze(base.parameters());
  }
  Variable operator()(const Variable& x) const {
    const Gathered whole(parameters());  // Only Zero3 has anything to gather.
    return base(x) + b(a(x));
  }
  [[nodiscard]] Parameters parameters() const {
    return base.parameters() + a.parameters() + b.parameters();
  }
  ColumnParallelLinear base;
  Linear a;
  ColumnParallelLinear b;
};

// Three steps on this rank's share of 10 samples. With the default groups, it is the unsharded run.
Shard train(const UpdateRule& rule, const ParallelGroups& groups) {
  const Lora layer(Linear("base", 8, 7), 4, groups.tensor);
  Zero3 optimizer(layer.parameters(), groups, rule, {.max_grad_norm = 1});
  const Range samples = balanced_range(10, groups.data.size(), groups.data.rank());
  for (int step = 0; step < 3; ++step) {
    const Tensor x = normal(Slice({10, 8}).with(0, samples), {.name = "x", .step = step});
    backward(sum(squared_relu(layer(constant(x))), groups.tensor));
    optimizer.step();
  }
  return layer.b.local().weight().held();
}

void compare(const std::string& name, const UpdateRule& rule) {
  const auto on_rank = [&](const Group& world) {
    return train(rule, make_parallel_groups(world, {.tensor = 2, .data = 3}));
  };
  const std::vector<Shard> shards = run_ranks(6, on_rank, {.strict = true});
  claim(name + " on 6 ranks is bitwise identical to the unsharded run",
        same_bits(assemble(shards), train(rule, {}).value));
}

}  // namespace

int main() {
  const auto op = [](const std::vector<Variable>& x) { return squared_relu(x[0]); };
  claim("the op agrees with finite differences", check_gradients(op, {normal({9}, {.seed = 1})}));
  compare("Lion", Lion{.lr = 0.01});
  compare("Muon", Muon{.lr = 0.01});
}
