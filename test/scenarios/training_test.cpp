// Training, after ruda: ZeRO-1 and tensor parallelism on two ranks.

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/optim/optimizer.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/regions.hpp>

#include "support/checks.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

constexpr AdamW adamw{.lr = 0.01};

Variable sum_of_squares(const Variable& x) {
  return sum(x * x);
}

Linear model_of(int rank) {
  return {"fc", 2, 3, {.seed = static_cast<std::uint64_t>(rank)}};
}

Tensor all_samples() {
  return {{3, 2}, {1, 2, -1, 0.5, 0.3, -2}};
}

// Rank 0 has two samples and rank 1 has one.
StepReport train_step(const Linear& model, Optimizer& optimizer, const Group& group) {
  const Tensor samples = split(all_samples(), 0, {2, 1})[group.rank()];
  backward(sum_of_squares(model(constant(samples))));
  return optimizer.step({.local_weight = samples.size(0)});
}

TEST_CASE("ZeRO-1 trains like a dense run, with each parameter's state on its owner") {
  on_ranks(2, [](const Group& group) {
    const Linear model = model_of(group.rank());
    Zero1 optimizer(model.parameters(), group, adamw, {.owners = {0, 1}});
    CHECK(same_bits(model.weight().value(), model_of(0).weight().value()));

    const Linear sums_first = model_of(0);
    const Linear divides_first = model_of(0);
    Optimizer sums_first_optimizer(sums_first.parameters(), adamw);
    Optimizer divides_first_optimizer(divides_first.parameters(), adamw);
    for (int step = 0; step < 3; ++step) {
      CHECK(train_step(model, optimizer, group).global_weight == 3);
      backward(sum_of_squares(sums_first(constant(all_samples()))));
      sums_first_optimizer.step({.local_weight = 3});
      backward(sum_of_squares(divides_first(constant(all_samples()))) / 3);
      divides_first_optimizer.step();
      for (int i = 0; i < 2; ++i) {
        const Tensor value = model.parameters()[i].value();
        CHECK(same_bits(value, sums_first.parameters()[i].value()));
        CHECK(all(less(abs(value - divides_first.parameters()[i].value()), 1e-6)));
      }
    }
    const OptimizerState state = optimizer.state();
    REQUIRE(state.parameters.size() == 1);
    CHECK(state.parameters.begin()->first == (group.is_main() ? "fc.weight" : "fc.bias"));
  });
}

TEST_CASE("putting the state and the model back repeats a step") {
  on_ranks(2, [](const Group& group) {
    const Linear model = model_of(group.rank());
    Zero1 optimizer(model.parameters(), group, adamw, {.owners = {0, 1}});
    train_step(model, optimizer, group);
    const OptimizerState state = optimizer.state();
    const Tensor weight = model.weight().master();
    const Tensor bias = model.bias()->master();

    train_step(model, optimizer, group);
    const Tensor next_weight = model.weight().master();
    const Tensor next_bias = model.bias()->master();
    CHECK_FALSE(same_bits(next_weight, weight));

    optimizer.load_state(state);
    model.weight().assign(weight);
    model.bias()->assign(bias);
    train_step(model, optimizer, group);
    CHECK(same_bits(model.weight().master(), next_weight));
    CHECK(same_bits(model.bias()->master(), next_bias));
  });
}

TEST_CASE("different owners are an error on both ranks") {
  on_ranks(2, [](const Group& group) {
    CHECK_THROWS_WITH_AS(
        Zero1(model_of(0).parameters(), group, adamw, {.owners = {group.rank(), 1 - group.rank()}}),
        "Zero1: the ranks disagree: rank 0 has owners [0, 1], but rank 1 has owners [1, 0]",
        CommError);
  });
}

TEST_CASE("a missing gradient fails on all ranks, or counts as zeros") {
  on_ranks(2, [](const Group& group) {
    const Parameter w("w", ones({}));
    DataParallel strict({w}, group, adamw);
    DataParallel lenient({w}, group, adamw, {.missing_gradient = MissingGradient::zero});
    if (group.is_main()) backward(w * 6);
    CHECK_REFUSES(strict.step({.local_weight = 1}), "rank 1 has no gradient for \"w\"");
    CHECK(lenient.step({.local_weight = 1}).gradients.at("w").value.item() == 3);
  });
}

TEST_CASE("column then row, from ready shards, equals plain dense layers") {
  const Tensor input({2, 2}, {1, 2, -1, 0.5});
  const Tensor w1({2, 4}, {1, 2, 3, 4, -1, 0.5, 2, -2});
  const Tensor b1({4}, {0.1, 0.2, 0.3, 0.4});
  const Tensor w2({4, 1}, {0.5, 1, -1, 0.25});
  const Tensor b2({1}, {0.25});
  const auto run = [](const auto& first, const auto& second, const Variable& x) {
    const Variable hidden = first(x);
    const Variable y = second(hidden * hidden);
    backward(sum_of_squares(y));
    return y.value();
  };

  for (const bool gathered : {false, true}) {
    on_ranks(2, [&](const Group& group) {
      const Linear first(Parameter("w1", w1), Parameter("b1", b1), WeightLayout::in_out);
      const Linear second(Parameter("w2", w2), Parameter("b2", b2), WeightLayout::in_out);
      const auto half = [&](const char* name, const Tensor& whole, int axis) {
        return parameter_from_shard(name, split(whole, axis, {2, 2})[group.rank()], group, axis);
      };
      const auto column = ColumnParallelLinear::from_shards(
          Linear(half("w1", w1, 1), half("b1", b1, 0), WeightLayout::in_out), group,
          {.gather_output = gathered});
      const auto row = RowParallelLinear::from_shards(
          Linear(half("w2", w2, 0), Parameter("b2", b2), WeightLayout::in_out), group,
          {.input = gathered ? RowInput::whole : RowInput::split});

      const Variable x(input);
      const Variable dense_x(input);
      CHECK(same_bits(run(column, row, x), run(first, second, dense_x)));
      CHECK(same_bits(x.grad(), dense_x.grad()));
      const Parameters sharded = column.parameters() + row.parameters();
      const Parameters dense = first.parameters() + second.parameters();
      for (int i = 0; i < 4; ++i)
        CHECK(same_bits(sharded[i].grad(), slice(dense[i].grad(), sharded[i].slice())));
    });
  }
}

TEST_CASE("scatter then gather returns the input, and its gradient is not multiplied") {
  on_ranks(2, [](const Group& group) {
    const Variable x(Tensor({1, 4}, {1, 2, 3, 4}));
    const Variable y = gather_from_region(scatter_to_region(x, group, 1), group, 1);
    backward(sum_of_squares(y));
    CHECK(same_bits(y.value(), x.value()));
    CHECK(same_bits(x.grad(), Tensor({1, 4}, {2, 4, 6, 8})));
  });
}

}  // namespace
}  // namespace goldshard::test
