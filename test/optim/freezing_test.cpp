#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "support/optimizers.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("backward does no work for a frozen weight, nor for what leads only to it") {
  constexpr std::int64_t product = std::int64_t{2} * 5 * 8 * 8;
  // Of three layers, those whose bit is set are frozen.
  const auto backward_flops = [](unsigned frozen, bool recomputes = false) {
    Parameters all;
    Variable x = constant(noise({5, 8}));
    for (unsigned i = 0; i < 3; ++i) {
      const Linear layer(std::to_string(i), 8, 8);
      if (((frozen >> i) & 1U) != 0) freeze(layer.parameters());
      all = all + layer.parameters();
      const auto block = [layer](const Variable& v) { return layer(tanh(v)); };
      x = recomputes ? recompute(block, x) : block(x);
    }
    Optimizer optimizer(all, AdamW{});
    const std::int64_t before = matmul_flops();
    backward(sum(x));
    optimizer.step();
    return matmul_flops() - before;
  };
  CHECK(backward_flops(0b000) == 5 * product);  // Three weight gradients, and two of inputs.
  CHECK(backward_flops(0b110) == 3 * product);
  CHECK(backward_flops(0b011) == product);
  CHECK(backward_flops(0b011, true) == 2 * product);  // Only the last layer runs again.
}

struct FrozenRun {
  std::map<std::string, Shard> weights = {};
  std::vector<std::string> tags = {};  // Of the reductions in backward and in the step.
  OptimizerState state = {};
  double norm = 0;
};

// Only `up` and the norm are trained. The others are frozen, or else left out of the optimizer.
template <class Strategy>
FrozenRun fine_tune(const ParallelGroups& groups, bool freezes) {
  const Sharding uneven{.split = Split::balanced};
  const VocabParallelEmbedding table(Embedding("frozen table", 9, 4), groups.tensor,
                                     {.split = Split::balanced});
  const Experts experts({"frozen gate_up", noise({3, 6, 4})}, {"frozen out", noise({3, 4, 3})},
                        groups);
  const Parameter gain("gain", noise({4}));
  const ColumnParallelLinear up(Linear("up", 4, 7), groups.tensor, {.sharding = uneven});
  const Linear dense_down("frozen down", 7, 4);
  if (freezes) freeze(table.parameters() + experts.parameters() + dense_down.parameters());
  const RowParallelLinear down(dense_down, groups.tensor, {.sharding = uneven});
  const auto head = ColumnParallelLinear::from_shards(Linear(table.weight()), groups.tensor);
  const Parameters trained = Parameters{gain} + up.parameters();
  const Parameters all = trained + table.parameters() + experts.parameters() + down.parameters();
  Strategy optimizer(freezes ? all : trained, groups, AdamW{.lr = 0.1, .weight_decay = 0.5},
                     {.max_grad_norm = 0.1});

  FrozenRun run;
  const CommObserver observer(groups.world, [&](const CommEvent& call) {
    if (call.name.find("reduce") != std::string::npos) run.tags.push_back(call.tag);
  });
  const Range mine = balanced_range(8, groups.data.size(), groups.data.rank());
  const Tensor ids = arange(mine);
  const Tensor chosen = unsqueeze(ids / 3, 1);
  const auto loss = [&] {
    const Gathered whole(all);
    const auto mixed = [&](const Variable& x) {
      return experts(x, chosen, constant(ones(chosen.shape())));
    };
    const Variable x = mixed(down(tanh(up(rms_norm(mixed(table(ids)), gain)))));
    return sum(vocab_parallel_cross_entropy(head(x), ids + 1, groups.tensor));
  };
  for (int step = 0; step < 2; ++step) {
    const Variable total = loss();
    run.tags.clear();
    backward(total);
    run.norm = optimizer.step().grad_norm;
  }
  for (const Parameter& p : all) run.weights[p.name()] = p.held();
  run.state = optimizer.state();
  return run;
}

void check_fine_tuned(const FrozenRun& run, const FrozenRun& dense) {
  CHECK(run.norm == dense.norm);
  for (const auto& entry : run.weights) {
    const Shard& own = entry.second;
    CHECK(same_bits(own.value, slice(dense.weights.at(entry.first).value, own.slice)));
  }
  CHECK(run.state.parameters.size() == 3);
  CHECK(std::count(run.tags.begin(), run.tags.end(), "up.weight") == 1);
  for (const std::string& tag : run.tags) CHECK(tag.find("frozen") == std::string::npos);
}

TEST_CASE("frozen weights in sharded layers stay as they are, and have no state or traffic") {
  const FrozenRun dense = fine_tune<Optimizer>({}, false);
  for (const ParallelSizes& sizes :
       {ParallelSizes{.data = 3}, {.tensor = 2, .data = 2, .expert = 2}}) {
    on_ranks(sizes.tensor * sizes.data, [&](const Group& world) {
      const ParallelGroups groups = make_parallel_groups(world, sizes);
      check_fine_tuned(fine_tune<DataParallel>(groups, true), dense);
      check_fine_tuned(fine_tune<Zero1>(groups, true), dense);
      check_fine_tuned(fine_tune<Zero2>(groups, true), dense);
      const FrozenRun sharded = fine_tune<Zero3>(groups, true);
      check_fine_tuned(sharded, dense);
      CHECK(sharded.weights.at("frozen down.weight").value.size(0) < 4);
    });
  }
}

TEST_CASE("a frozen layer in 8 bits exchanges no maxima for its weight's gradient") {
  on_ranks(2, [](const Group& tensor) {
    const auto run = [&](bool frozen) {
      const ColumnParallelLinear layer(Linear({"w", noise({6, 4}), {.frozen = frozen}}), tensor,
                                       {.precision = LowPrecision{LinearFormat::fp8}});
      const Variable x(noise({1, 3, 4}));
      const Variable y = layer(x);
      const std::int64_t before = tensor.traffic().sent_bytes;
      backward(sum(sin(y)));
      const std::int64_t sent = tensor.traffic().sent_bytes - before;
      return std::pair{sent, x.grad()};
    };
    const auto frozen = run(true);
    const auto trained = run(false);
    CHECK(frozen.first < trained.first);
    CHECK(same_bits(frozen.second, trained.second));
  });
}

TEST_CASE("freezing too late or on some ranks only is refused, and so is a frozen gradient") {
  on_ranks(2, [](const Group& data) {
    const Parameter w("w", ones({2}), {.frozen = data.is_main()});
    CHECK_THROWS_WITH_AS(DataParallel({w}, data, Sgd{}), doctest::Contains("frozen"), CommError);
  });
  const auto freeze_one_shard = [](const Group& tensor) {
    const ColumnParallelLinear layer(Linear("up", 2, 2), tensor);
    if (tensor.is_main()) freeze(layer.parameters());
    Optimizer optimizer(layer.parameters(), {.tensor = tensor}, Sgd{});
    backward(sum(layer(Variable(ones({1, 2})))));
    optimizer.step();
  };
  CHECK_REFUSES(run_ranks(2, freeze_one_shard), "another rank trains it");
  const Parameter w("w", ones({2}));
  {
    const Optimizer optimizer({w}, Sgd{});
    CHECK_REFUSES(freeze({w}), "before making the optimizer");
  }
  give_gradient(w, ones({2}));
  freeze({w});
  CHECK_REFUSES(w.grad(), "it is frozen");
  CHECK_FALSE(w.grad_terms().has_value());
  CHECK(Optimizer({w}, Sgd{}).step().gradients.empty());
}

}  // namespace
}  // namespace goldshard::test
