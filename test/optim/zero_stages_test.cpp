#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/comm/observer.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/parallel/linear.hpp>

#include "support/optimizers.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

struct StageRun {
  std::vector<Shard> weights = {};
  std::vector<double> norms = {};
  int early_calls = 0;
};

struct StageOptions {
  DType dtype = DType::f32;
  bool recomputes = false;
  OptimizerOptions optimizer = {.max_grad_norm = 0.1};
};

// Two steps of three micro-batches. The first data rank has most tokens, so that its terms must
// travel while the others' are still light. The last layer has fewer rows than there may be ranks.
template <class Strategy>
StageRun train_in_stage(const ParallelGroups& groups, const StageOptions& options) {
  const InitOptions init{.dtype = options.dtype};
  const Embedding table("table", 9, 8, init);
  const Parameter gain("gain", noise({8}), {.dtype = options.dtype});
  const Parameter scalar("scalar", full({}, 0.7), {.dtype = options.dtype});
  const ColumnParallelLinear up(Linear("up", 8, 14, init), groups.tensor);
  const RowParallelLinear down(Linear("down", 14, 2, init), groups.tensor);
  const Parameters of_block = Parameters{gain} + up.parameters() + down.parameters();
  const Parameters all = of_block + table.parameters() + Parameters{scalar};
  Strategy optimizer(all, groups, AdamW{.lr = 0.01}, options.optimizer);
  const auto block = [&](const Variable& x) {
    const Gathered whole(of_block);
    return down(tanh(up(rms_norm(x, gain))));
  };

  const Group& data = groups.data;
  Range mine = balanced_range(50, data.size(), data.rank());
  mine = {data.is_main() ? 0 : 1200 + mine.begin, 1200 + mine.end};
  StageRun run;
  for (int step = 0; step < 2; ++step) {
    const Tensor ids = slice(random_integers({1250}, 9, {.step = step}), 0, mine);
    const CommObserver observer(groups.world, [&](const CommEvent& call) {
      run.early_calls += call.name == "reduce_scatter" && call.tag.starts_with("terms of") ? 1 : 0;
    });
    for (const Tensor& some : split(ids, 0, balanced_sizes(mine.size(), 3))) {
      const Variable x = [&] {
        const Gathered whole({table.weight(), scalar});
        return table(some) * scalar;
      }();
      backward(sum(sin(options.recomputes ? recompute(block, x) : block(x))));
    }
    run.norms.push_back(optimizer.step().grad_norm);
  }
  for (const Parameter& parameter : all) run.weights.push_back(parameter.held());
  return run;
}

void check_stage(const StageRun& run, const StageRun& dense) {
  CHECK(run.early_calls > 0);
  CHECK(run.norms == dense.norms);
  for (std::size_t i = 0; i < run.weights.size(); ++i)
    CHECK(same_bits(run.weights[i].value, slice(dense.weights[i].value, run.weights[i].slice)));
}

TEST_CASE("Zero2 and Zero3 end with the dense bits, after terms have travelled") {
  for (const StageOptions& options : {StageOptions{}, {.dtype = DType::bf16, .recomputes = true}}) {
    const StageRun dense = train_in_stage<Optimizer>({}, {.dtype = options.dtype});
    for (const ParallelSizes& sizes :
         {ParallelSizes{.data = 3}, {.data = 5}, {.tensor = 2, .data = 2}}) {
      on_ranks(sizes.tensor * sizes.data, [&](const Group& world) {
        INFO("tp ", sizes.tensor, ", dp ", sizes.data, ", ", to_string(options.dtype));
        const ParallelGroups groups = make_parallel_groups(world, sizes);
        check_stage(train_in_stage<Zero2>(groups, options), dense);
        check_stage(train_in_stage<Zero3>(groups, options), dense);
      });
    }
  }
}

TEST_CASE("Zero2 may give whole parameters to their owners") {
  const StageRun dense = train_in_stage<Optimizer>({}, {});
  on_ranks(3, [&](const Group& world) {
    const StageOptions options{
        .optimizer = {.max_grad_norm = 0.1, .partition = Partition::parameters}};
    check_stage(train_in_stage<Zero2>(make_parallel_groups(world, {.data = 3}), options), dense);
  });
}

TEST_CASE("under Zero3 a rank holds its rows, and the whole weight only while it is Gathered") {
  on_ranks(3, [](const Group& data) {
    const Tensor value = noise({7, 2});
    const Parameter w("w", value);
    const Zero3 optimizer({w}, data, Sgd{});
    const Range mine = balanced_range(7, 3, data.rank());
    CHECK(w.held().slice == Slice({7, 2}).with(0, mine));
    CHECK(same_bits(w.held().value, slice(value, 0, mine)));
    CHECK_REFUSES(w.master(), "use held()");

    std::weak_ptr<const std::byte> whole;
    const Variable y = [&] {
      const Gathered outer({w});
      { const Gathered inner({w, w}); }
      CHECK(same_bits(w.value(), value));
      CHECK_REFUSES(w.assign(value), "while it is Gathered");
      whole = w.value().buffer().data;
      return linear(Variable(ones({1, 2})), w);
    }();
    CHECK(whole.expired());
    CHECK_REFUSES(w.value(), "while a Gathered of it lives");

    w.assign(value * 2);
    const Gathered again({w});
    CHECK(same_bits(w.value(), value * 2));
  });
}

TEST_CASE("Zero2 and Zero3 refuse what they cannot do") {
  on_ranks(2, [](const Group& data) {
    const Parameter w("w", noise({4, 8}));
    CHECK_REFUSES(Zero3({w}, data, Sgd{}, {.owners = {0}}), "leave out owners");
    {
      Zero2 optimizer({w}, data, Sgd{});
      for (int i = 0; i < 2; ++i) backward(sum(linear(constant(noise({600, 8}, data.rank())), w)));
      for (int attempt = 0; attempt < 2; ++attempt)
        CHECK_REFUSES(optimizer.step({.local_weight = data.rank()}), "gone to their owners");
      optimizer.step();
      give_gradient(w, ones({4, 8}));
      CHECK(optimizer.step({.local_weight = data.rank()}).global_weight == 1);
    }
    { const Zero3 optimizer({w}, data, Sgd{}); }
    CHECK_REFUSES(Zero1({w}, data, Sgd{}), "needs Zero3");
  });
}

}  // namespace
}  // namespace goldshard::test
