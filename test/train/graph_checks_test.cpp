// The checks of a user's graph watch the models too, whose ranks may hold equal values by chance.

#include <cmath>
#include <optional>
#include <vector>

#include <goldshard/comm/run_ranks.hpp>

#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("no check objects to equal tokens, idle ranks, or weights that are all 0, 1 or NaN") {
  const std::vector<Layout> layouts{
      {.tp = 3, .dp = 3, .zero = 0},
      {.tp = 2, .dp = 2, .pp = 2, .sequence_parallel = true, .zero = 3, .recompute = true},
      {.tp = 2, .sequence_parallel = true, .micro_batches = 2, .cp = 3},
      {.dp = 2, .zero = 2, .cp = 3}};
  for (const char* model :
       {"tiny-llama", "tiny-gpt2", "tiny-moe", "fixtures/models/deepseek_v3-variant"}) {
    Job job = job_of(model, {}, {.batch = 2, .seq = 4});
    job.batches = [](std::int64_t) {
      TokenBatch batch{.input_ids = ones({2, 4}, DType::i64), .labels = ones({2, 4}, DType::i64)};
      batch.position_ids = zeros({2, 4}, DType::i64);
      return batch;
    };
    for (const std::optional<double> weight : {std::optional<double>(), {0}, {1}, {NAN}}) {
      const auto train = [&](const Layout& layout, const Group& world) {
        Trainer trainer(job, layout, world);
        for (const Parameter& parameter : trainer.parameters()) {
          if (weight) parameter.assign(full(parameter.slice().local_shape(), *weight));
        }
        (void)trainer.step(0);
        const StepResult second = trainer.step(1);
        return Tensor({2}, {second.loss, second.grad_norm});
      };
      const Tensor dense = train({}, Group());
      for (Layout layout : layouts) {
        if (job.model.config.graph->experts > 0 && layout.zero >= 2) layout.ep = 2;
        INFO(std::string(model), " ", to_string(layout), " ", weight.value_or(-1));
        const auto split = [&](const Group& world) { return train(layout, world); };
        CHECK(same_bits(run_ranks(layout.ranks(), split)[0], dense));
      }
    }
  }
}

}  // namespace
}  // namespace goldshard::test
