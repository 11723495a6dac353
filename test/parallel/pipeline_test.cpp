#include <goldshard/nn/layers.hpp>
#include <goldshard/optim/optimizer.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/pipeline.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a pipeline with a weight tied across its ends has the dense bits") {
  on_ranks(3, [](const Group& world) {
    const Tensor x = noise({5, 4});
    const Linear dense_tied("tied", 4, 4, {.bias = false});
    const Linear dense_middle("middle", 4, 4);
    const Variable dense_out = dense_tied(tanh(dense_middle(tanh(dense_tied(constant(x))))));
    backward(dense_out, full({5, 4}, 1.0 / 3));
    const Linear& dense = world.rank() == 1 ? dense_middle : dense_tied;

    const ParallelGroups groups = make_parallel_groups(world, {.pipeline = 3});
    const Linear layer = world.rank() == 1
                             ? Linear("middle", 4, 4)
                             : Linear(Parameter("tied.weight", dense.weight().master(),
                                                {.summed_over = {groups.ends}}));
    const auto micro_batches = split(x, 0, {2, 0, 3});
    const auto forward = [&](int number, const std::optional<Variable>& input) {
      const Variable y = layer(input.value_or(constant(micro_batches[number])));
      return world.rank() == 2 ? y : tanh(y);
    };
    const auto outputs =
        run_pipeline(groups.pipeline, forward, {.micro_batches = 3, .loss_gradient = 1.0 / 3});

    CHECK(outputs.size() == (world.rank() == 2 ? 3 : 0));
    if (world.rank() == 2) CHECK(same_bits(concatenate(outputs, 0), dense_out.value()));
    CHECK(same_bits(layer.weight().grad(), dense.weight().grad()));
    const double norm = Optimizer(layer.parameters(), groups, AdamW{}).step().grad_norm;
    CHECK(norm ==
          Optimizer(dense_tied.parameters() + dense_middle.parameters(), AdamW{}).step().grad_norm);
    CHECK(same_bits(layer.weight().master(), dense.weight().master()));
  });
}

TEST_CASE("a first stage may be frozen") {
  on_ranks(2, [](const Group& stages) {
    const Parameter w("w", full({}, 2));
    run_pipeline(stages, [&](int, const std::optional<Variable>& input) {
      return input ? *input * w : constant(full({}, 3));
    });
    CHECK(w.grad().item() == (stages.is_main() ? 0 : 3));
  });
}

TEST_CASE("frozen stages get no gradient, and the others get the same one") {
  for (const Schedule schedule : {Schedule::gpipe, Schedule::one_forward_one_backward}) {
    on_ranks(4, [&](const Group& stages) {
      const auto run = [&](int frozen_stages) {
        const Parameter w("w", full({}, 2), {.frozen = stages.rank() < 2});
        const std::int64_t before = stages.traffic().sent_bytes;
        run_pipeline(stages,
                     [&](int, const std::optional<Variable>& input) {
                       return input.value_or(constant(full({}, 3))) * w;
                     },
                     {.micro_batches = 5, .schedule = schedule, .frozen_stages = frozen_stages});
        if (stages.rank() >= 2) CHECK(w.grad().item() == 5 * 3 * 8);
        return stages.traffic().sent_bytes - before;
      };
      const std::int64_t usual = run(0);
      CHECK(usual - run(2) == (stages.rank() == 1 || stages.rank() == 2 ? 5 * 4 : 0));
    });
  }
  const auto trained = [](int, const std::optional<Variable>&) { return Variable(ones({})); };
  const auto run = [&](const Group& stages) {
    run_pipeline(stages, trained, {.frozen_stages = 1});
  };
  CHECK_REFUSES(run_ranks(2, run), "stage 0 needs a gradient");
  CHECK_REFUSES(run(Group()), "from 0 to 0");
}

TEST_CASE("stages that disagree on the number of micro-batches are told so") {
  on_ranks(2, [](const Group& stages) {
    const auto forward = [](int, const std::optional<Variable>&) { return Variable(ones({})); };
    CHECK_THROWS_WITH_AS(run_pipeline(stages, forward, {.micro_batches = 2 + stages.rank()}),
                         doctest::Contains("micro-batch 0 of 3"), CommError);
  });
}

}  // namespace
}  // namespace goldshard::test
