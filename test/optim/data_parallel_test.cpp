#include <cmath>

#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/sharding.hpp>

#include "support/optimizers.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("the norm counts shards, replicas and ZeRO's rows once each") {
  on_ranks(4, [](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, {.tensor = 2, .data = 2});
    const Parameter sharded = parameter_from_shard("sharded", zeros({1}), groups.tensor, 0);
    const Parameter replicated("replicated", zeros({1}));
    Zero1 optimizer({sharded, replicated}, groups.data, Sgd{.lr = 1}, {.max_grad_norm = 1});
    give_gradient(sharded, full({1}, (3 + groups.tensor.rank()) / 2.0));
    give_gradient(replicated, full({1}, 6));
    CHECK(optimizer.step().grad_norm == 13);
    CHECK(replicated.master().item() == doctest::Approx(-12.0 / 13));
  });
}

TEST_CASE("all ranks that sum a weight's gradient clip it by the same norm") {
  on_ranks(2, [](const Group& group) {
    const Parameter w("w", zeros({2}), {.summed_over = {group}});
    Optimizer optimizer({w}, Sgd{.lr = 1}, {.max_grad_norm = 1});
    give_gradient(w, Tensor({2}, {1.5, 2}));
    CHECK(optimizer.step().grad_norm == 5);
  });
}

TEST_CASE("every token weighs the same, whichever rank has it") {
  for (const bool first_rank_is_empty : {false, true}) {
    on_ranks(2, [&](const Group& group) {
      const Parameter loss_of_token("w", ones({}));
      DataParallel optimizer({loss_of_token}, group, Sgd{});
      const Tensor factors = group.is_main() ? full({first_rank_is_empty ? 0 : 1}, 4) : ones({3});
      backward(sum(loss_of_token * constant(factors)));
      const StepReport report = optimizer.step({.local_weight = factors.numel()});
      CHECK(report.global_weight == (first_rank_is_empty ? 3 : 4));
      CHECK(report.gradients.at("w").value.item() == (first_rank_is_empty ? 1 : 1.75));
    });
  }
}

TEST_CASE("a tied weight has one gradient and one state") {
  on_ranks(2, [](const Group& group) {
    const Parameter tied("tied", ones({}));
    DataParallel optimizer({tied, tied}, group, AdamW{});
    const double lookup = 1 + 2 * group.rank();
    backward(tied * lookup + tied * (10 * lookup));
    CHECK(optimizer.step({.local_weight = 1}).gradients.at("tied").value.item() == 22);
    CHECK(optimizer.state().parameters.size() == 1);
  });
}

TEST_CASE("an overflow on one rank makes all skip the step and halve the scale") {
  on_ranks(2, [](const Group& group) {
    const Parameter w("w", ones({2}));
    Zero1 optimizer({w}, group, AdamW{}, {.loss_scale = 1024});
    give_gradient(w, Tensor({2}, {1, group.is_main() ? INFINITY : 1}));
    CHECK(optimizer.step().skipped);
    const ParameterState state = optimizer.state().parameters.at("w");
    CHECK(same_bits(w.master(), ones({2})));
    CHECK(state.step == 0);
    CHECK(same_bits(state.tensors.at("exp_avg"), zeros({1})));
    CHECK(optimizer.loss_scale() == 512);

    give_gradient(w, full({2}, 512));
    const StepReport report = optimizer.step();
    CHECK_FALSE(report.skipped);
    CHECK(report.gradients.at("w").value.item() == 2);
    CHECK(all(less(w.master(), 1)));
  });
}

TEST_CASE("a parameter that no rank used is left alone, and one that some used counts zeros") {
  on_ranks(2, [](const Group& group) {
    const Parameters w{{"p", ones({})}, {"q", ones({})}};
    DataParallel optimizer(w, group, AdamW{}, {.missing_gradient = MissingGradient::zero});
    if (group.is_main()) give_gradient(w[0], full({}, 6));
    const StepReport report = optimizer.step({.local_weight = 1});
    CHECK(report.gradients.at("p").value.item() == 3);
    CHECK(report.gradients.count("q") == 0);
    CHECK(w[1].master().item() == 1);
  });
}

TEST_CASE("a rank of weight 0 adds nothing, and a total of 0 is an error") {
  on_ranks(2, [](const Group& group) {
    const Parameter w("w", ones({}));
    DataParallel optimizer({w}, group, Sgd{});
    give_gradient(w, full({}, group.is_main() ? NAN : 6));
    CHECK_REFUSES(optimizer.step({.local_weight = 0}), "the total weight is 0");
    CHECK(optimizer.step({.local_weight = 2 * group.rank()}).gradients.at("w").value.item() == 3);
  });
}

TEST_CASE("a rank of weight 0 still adds up the other ranks' tensor-parallel terms") {
  on_ranks(4, [](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, {.tensor = 2, .data = 2});
    const Parameter gain("gain", zeros({2}));  // As of a norm that all heads share.
    Zero1 optimizer({gain}, groups.data, Sgd{.lr = 1});
    backward(copy_to_region(gain, groups.tensor), full({2}, 1 + world.rank()));
    optimizer.step({.local_weight = groups.data.is_main() ? 1 : 0});
    CHECK(same_bits(gain.master(), full({2}, -3)));
  });
}

TEST_CASE("ZeRO-1 with more ranks than rows or parameters has the dense bits") {
  for (const Partition partition : {Partition::rows, Partition::parameters}) {
    on_ranks(4, [&](const Group& group) {
      const auto model = [] { return Parameters{{"vector", noise({3})}, {"scalar", noise({})}}; };
      const Parameters dense = model();
      const Parameters mine = model();
      const OptimizerOptions options{.max_grad_norm = 1, .partition = partition};
      Optimizer plain(dense, AdamW{}, options);
      Zero1 zero(mine, group, AdamW{}, options);
      for (int step = 0; step < 3; ++step) {
        for (std::size_t i = 0; i < dense.size(); ++i) {
          const auto gradient = [&](int rank) {
            return noise(dense[i].master().shape(), 4 * step + rank);
          };
          for (int rank = 0; rank < 4; ++rank) give_gradient(dense[i], gradient(rank));
          give_gradient(mine[i], gradient(group.rank()));
        }
        CHECK(zero.step().grad_norm == plain.step().grad_norm);
        zero.load_state(zero.state());
      }
      for (std::size_t i = 0; i < dense.size(); ++i)
        CHECK(same_bits(mine[i].master(), dense[i].master()));
      for (const auto& [name, state] : zero.state().parameters) {
        CHECK(
            same_bits(state.tensors.at("exp_avg"),
                      slice(plain.state().parameters.at(name).tensors.at("exp_avg"), state.slice)));
      }
    });
  }
}

TEST_CASE("whole parameters go, largest first, to the rank that owns least") {
  on_ranks(2, [](const Group& group) {
    const Parameters w{{"5", zeros({5})}, {"4", zeros({4})}, {"3", zeros({3})}, {"2", zeros({2})}};
    std::string owned;
    const Zero1 optimizer(w, group, AdamW{}, {.partition = Partition::parameters});
    for (const auto& [name, state] : optimizer.state().parameters) owned += name;
    CHECK(owned == (group.is_main() ? "25" : "34"));
  });
}

TEST_CASE("ranks with uneven shards choose the same owners") {
  on_ranks(4, [](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, {.tensor = 2, .data = 2});
    const Parameter shard =
        parameter_from_shard("shard", zeros({3 - 2 * groups.tensor.rank()}), groups.tensor, 0);
    const Parameter gain("gain", zeros({2}));
    Zero1 optimizer({shard, gain}, groups.data, Sgd{.lr = 1}, {.partition = Partition::parameters});
    backward(copy_to_region(gain, groups.tensor), full({2}, 1 + world.rank()));
    optimizer.step();
    CHECK(same_bits(gain.master(), full({2}, -10)));
  });
}

TEST_CASE("a tied weight may have another owner on each stage") {
  on_ranks(4, [](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, {.data = 2, .pipeline = 2});
    const Parameter tied("tied", zeros({4}), {.summed_over = {groups.ends}});
    Zero1 optimizer({tied}, groups, Sgd{.lr = 1}, {.owners = {groups.pipeline.rank()}});
    give_gradient(tied, full({4}, 1 + world.rank()));
    CHECK(optimizer.step().grad_norm == 20);
    CHECK(same_bits(tied.master(), full({4}, -10)));
  });
}

TEST_CASE("a plain optimizer refuses data-parallel ranks, whose gradients it would not add") {
  on_ranks(2, [](const Group& world) {
    const ParallelGroups groups = make_parallel_groups(world, {.data = 2});
    CHECK_REFUSES(Optimizer({{"w", zeros({1})}}, groups, Sgd{}), "use DataParallel or Zero1");
  });
}

TEST_CASE("a set-up that one rank refuses fails on all") {
  on_ranks(2, [](const Group& group) {
    const Parameter w("w", zeros({2}));
    CHECK_REFUSES(Zero1({w}, group, AdamW{}, {.owners = {2 * group.rank()}}),
                  "on rank 1: the owner of \"w\" is rank 2");
    CHECK_THROWS_WITH_AS(DataParallel({{"w", zeros({2 + group.rank()})}}, group, AdamW{}),
                         doctest::Contains("but rank 1 has \"w\" as f32[0:3] of [3]"), CommError);
    DataParallel optimizer({w}, group, AdamW{});
    optimizer.set_learning_rate(group.rank());
    CHECK_THROWS_WITH_AS(optimizer.step(), doctest::Contains("lr=1"), CommError);
  });
}

TEST_CASE("a shard must say both which part it is and who holds the others") {
  on_ranks(2, [](const Group& group) {
    const Slice half = Slice({2}).with(0, balanced_range(2, 2, group.rank()));
    CHECK_REFUSES(Optimizer({{"w", ones({1}), {.slice = half}}}, Sgd{}), "has no split_over");
    CHECK_REFUSES(Optimizer({{"w", ones({1}), {.split_over = {group}}}}, Sgd{}), "no slice");
  });
}

}  // namespace
}  // namespace goldshard::test
