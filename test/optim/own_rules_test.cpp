// Update rules of the user's own: the examples' Lion and Muon, and one that needs every element.

#include <map>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "../../examples/lion.hpp"
#include "../../examples/muon.hpp"
#include "support/optimizers.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

#include "fixtures/update_rules.inc"

// On even steps it reverses the whole gradient, whatever its shape. So a misplaced element shows,
// and so does a rank that has lost count of the steps.
struct Reversing {
  double lr = 0.1;
  double weight_decay = 0;

  static std::vector<std::string> state_names(const WeightInfo& /*info*/) { return {"total"}; }

  Tensor update(Update& u) const {
    Tensor g = u.gradient();
    if (u.step % 2 == 0) {
      const Tensor all = u.whole(g);
      const Tensor backwards = static_cast<double>(all.numel() - 1) - arange(all.numel());
      g = u.part(reshape(take(reshape(all, {-1}), 0, backwards), u.info.shape));
    }
    u.state["total"] = u.state["total"] + g;
    return u.weight - lr * u.state["total"];
  }
};

struct RuleRun {
  std::map<std::string, Shard> weights = {};
  OptimizerState state = {};
};

struct RuleLayout {
  int stage = 0;
  ParallelSizes sizes = {};
  Partition partition = Partition::rows;
};

Optimizer optimizer_for(const RuleLayout& layout, const Parameters& all,
                        const ParallelGroups& groups, const UpdateRule& rule) {
  const OptimizerOptions options{
      .max_grad_norm = 0.1, .partition = layout.partition, .no_decay = {"scalar"}};
  if (layout.stage == 0) return DataParallel(all, groups, rule, options);
  if (layout.stage == 1) return Zero1(all, groups, rule, options);
  if (layout.stage == 2) return Zero2(all, groups, rule, options);
  return Zero3(all, groups, rule, options);
}

std::map<std::string, Tensor> weights_of(const std::vector<RuleRun>& ranks) {
  std::map<std::string, Tensor> weights;
  for (const auto& entry : ranks[0].weights) {
    std::vector<Shard> shards;
    shards.reserve(ranks.size());
    for (const RuleRun& rank : ranks) shards.push_back(rank.weights.at(entry.first));
    weights[entry.first] = assemble(shards);
  }
  return weights;
}

// Few sizes divide, `up` is fused, and `head` has fewer rows than there are tensor or data ranks.
std::vector<RuleRun> train_with(const UpdateRule& rule, const RuleLayout& layout, Range steps,
                                const std::vector<RuleRun>& before = {}) {
  const auto run = [&](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, layout.sizes);
    const Sharding uneven{.split = Split::balanced};
    const Parameter scalar("scalar", full({}, 0.7));
    const ColumnParallelLinear up(Linear("up", 5, 14), groups.tensor,
                                  {.sharding = {.split = Split::balanced, .fused = {7, 7}}});
    const RowParallelLinear down(Linear("down", 7, 4), groups.tensor, {.sharding = uneven});
    const Experts experts({"gate_up", noise({3, 6, 4})}, {"out", noise({3, 4, 3})}, groups);
    const ColumnParallelLinear head(Linear("head", 4, 1), groups.tensor, {.sharding = uneven});
    const Parameters all = Parameters{scalar} + up.parameters() + down.parameters() +
                           experts.parameters() + head.parameters();
    Optimizer optimizer = optimizer_for(layout, all, groups, rule);
    if (!before.empty()) {
      const auto weights = weights_of(before);
      for (const Parameter& p : all) p.assign(slice(weights.at(p.name()), p.slice()));
      std::vector<OptimizerState> saved;
      saved.reserve(before.size());
      for (const RuleRun& rank : before) saved.push_back(rank.state);
      optimizer.load_states(saved);
    }

    const Range mine = balanced_range(7, groups.data.size(), groups.data.rank());
    const auto loss = [&](std::int64_t step) {
      const Gathered whole(all);
      const Variable both = up(constant(slice(noise({7, 5}, step + 1), 0, mine)) * scalar);
      const auto halves = split(both, 1, balanced_sizes(both.shape()[1], 2));
      const Tensor chosen = unsqueeze(arange(mine) / 3, 1);
      return sum(sin(head(
          experts(down(tanh(halves[0]) * halves[1]), chosen, constant(ones(chosen.shape()))))));
    };
    for (std::int64_t step = steps.begin; step < steps.end; ++step) {
      backward(loss(step));
      optimizer.step();
    }
    RuleRun result{.state = optimizer.state()};
    for (const Parameter& p : all) result.weights[p.name()] = p.held();
    return result;
  };
  return run_ranks(layout.sizes.tensor * layout.sizes.data, run);
}

TEST_CASE("a rule of one's own has the dense bits on any layout, and resumes on any other") {
  const std::vector<RuleLayout> layouts{{0, {.tensor = 2, .data = 2}},
                                        {1, {.data = 3}},
                                        {2, {.tensor = 2, .data = 3}},
                                        {3, {.data = 5}},
                                        {1, {.tensor = 3, .data = 2}, Partition::parameters},
                                        {3, {.tensor = 2, .data = 4, .expert = 2}}};
  for (const UpdateRule& rule : std::vector<UpdateRule>{Lion{.lr = 0.05, .weight_decay = 0.1},
                                                        Muon{.lr = 0.05}, Reversing{}}) {
    const auto halfway = weights_of(train_with(rule, {}, {0, 1}));
    const auto dense = weights_of(train_with(rule, {}, {0, 3}));
    CHECK_FALSE(same_bits(halfway.at("up.weight"), dense.at("up.weight")));
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      CAPTURE(i);
      const auto first = train_with(rule, layouts[i], {0, 1});
      const auto saved = weights_of(first);
      const auto resumed =
          weights_of(train_with(rule, layouts[(i + 1) % layouts.size()], {1, 3}, first));
      for (const auto& entry : dense) {
        CAPTURE(entry.first);
        CHECK(same_bits(saved.at(entry.first), halfway.at(entry.first)));
        CHECK(same_bits(resumed.at(entry.first), entry.second));
      }
    }
  }
}

// As in scripts/fixtures/update_rules.py.
void check_against(const std::vector<Tensor>& pytorch, const UpdateRule& rule) {
  const auto values = [](const Shape& shape, int step) {
    const Tensor i = reshape(arange(numel(shape), DType::f32), shape);
    return sin(i * i + 3 * step * (i + 1));
  };
  const Parameters weights{{"tall", values({7, 4}, 0)}, {"wide", values({3, 6}, 0)}};
  Optimizer optimizer(weights, rule, {.max_grad_norm = 8});
  for (int step = 1; step <= 4; ++step) {
    for (const Parameter& w : weights) give_gradient(w, values(w.value().shape(), step) * step);
    optimizer.step();
  }
  for (std::size_t i = 0; i < weights.size(); ++i)
    CHECK(relative_error(weights[i].master(), pytorch[i]) < 2e-7);
}

TEST_CASE("Muon and Lion follow PyTorch") {
  check_against(pytorch_muon, Muon{.lr = 0.125, .weight_decay = 0.25});
  check_against(pytorch_lion, Lion{.lr = 0.125, .weight_decay = 0.25});
}

TEST_CASE("set_learning_rate and no_decay reach a rule of one's own") {
  const Parameters w{{"a", full({}, 8)}, {"b", full({}, 8)}};
  Optimizer optimizer(w, Lion{.weight_decay = 0.5}, {.no_decay = {"b"}});
  optimizer.set_learning_rate(0.5);
  for (const Parameter& each : w) give_gradient(each, full({}, 3));
  optimizer.step();
  CHECK(w[0].master().item() == 5.5);
  CHECK(w[1].master().item() == 7.5);
}

struct AnyRule {
  Tensor (*update)(Update&);
  double lr = 1;
  double weight_decay = 0;

  static std::vector<std::string> state_names(const WeightInfo& /*info*/) { return {"m"}; }
};

TEST_CASE("a rule's mistakes are named") {
  on_ranks(2, [](const Group& data) {
    const auto step = [&](Tensor (*update)(Update&)) {
      const Parameter w("w", ones({4, 2}));
      Zero1 optimizer({w}, data, AnyRule{update});
      give_gradient(w, noise({4, 2}, data.rank()));
      optimizer.step();
    };
    CHECK_REFUSES(step([](Update& u) { return u.whole(u.weight); }), "left the weight f32[4, 2]");
    CHECK_REFUSES(step([](Update& u) { return u.state["n"] = u.weight; }), "n f32[2, 2]; list");
    CHECK_REFUSES(step([](Update& u) { return u.part(u.weight); }), "needs the shape [4, 2]");
    CHECK_REFUSES(step([](Update& u) { return u.whole(ones({3})); }), "needs the shape [2, 2]");
    CHECK_REFUSES(step([](Update& u) { return AdamW{}.update(u); }), "exp_avg and exp_avg_sq");
    CHECK_REFUSES(step([](Update& u) { return u.state.at("n"); }), "m f32[2, 2]");
    CHECK_REFUSES(Zero1({}, data, Lion{.lr = -1}), "lr must be at least 0");
    CHECK_THROWS_WITH_AS(Zero1({}, data, Lion{.lr = 1.0 + data.rank()}), doctest::Contains("lr=2"),
                         CommError);
  });
}

TEST_CASE("a rule that gathers on some ranks only is caught at that call") {
  const auto step = [](const Group& data) {
    const Parameter w("w", ones({1, 2}));
    Zero1 optimizer({w}, data, AnyRule{[](Update& u) {
                      return u.weight.numel() == 0 ? u.weight : u.part(u.whole(u.weight));
                    }});
    give_gradient(w, noise({1, 2}, data.rank()));
    optimizer.step();
  };
  CHECK_THROWS_WITH_AS(run_ranks(2, step), doctest::Contains("Update::whole of w"), CommError);
}

TEST_CASE("saved states that do not make up the whole are refused") {
  std::vector<OptimizerState> saved = run_ranks(2, [](const Group& data) {
    return Zero1({{"w", ones({4})}}, data, Lion{}).state();
  });
  const Parameter w("w", ones({4}));
  Optimizer optimizer({w}, Lion{});
  CHECK_REFUSES(optimizer.load_states({}), "no saved states");
  CHECK_REFUSES(optimizer.load_states({saved[0]}), "no shard holds element [2]");
  CHECK_REFUSES(Optimizer({w}, AdamW{}).load_states(saved), "exp_avg_sq");
  CHECK_REFUSES(Optimizer({{"v", ones({4})}}, Lion{}).load_states(saved), "holds nothing");
  CHECK_REFUSES(Optimizer({{"w", ones({3})}}, Lion{}).load_states(saved), "does not fit");
  saved[1].parameters.at("w").step = 1;
  CHECK_REFUSES(optimizer.load_states(saved), "from different steps");
}

}  // namespace
}  // namespace goldshard::test
