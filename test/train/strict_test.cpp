#include <doctest/doctest.h>

#include <goldshard/comm/run_ranks.hpp>

#include "support/jobs.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

void check_strictly(const std::string& model, const Layout& layout) {
  INFO(model, " ", to_string(layout));
  const Job job = job_of(model, {.dtype = DType::bf16, .dropout = layout.pp > 1 ? 0.1 : 0},
                         {.batch = 3, .seq = 5});
  const auto second_loss = [&](const Group& world) {
    Trainer trainer(job, world.size() == 1 ? Layout{} : layout, world);
    (void)trainer.step(0);
    return trainer.step(1).loss;
  };
  CHECK(run_ranks(layout.ranks(), second_loss, {.strict = true})[0] == second_loss(Group()));
}

TEST_CASE("strict mode has no objection to the models, and changes no result") {
  for (const char* model : {"tiny-llama", "tiny-gpt2"}) {
    check_strictly(model, {.tp = 4, .dp = 2});
    check_strictly(model,
                   {.tp = 3, .dp = 2, .pp = 2, .sequence_parallel = true, .micro_batches = 2});
  }
  for (const char* model : {"tiny-moe", "fixtures/models/gpt_oss", "fixtures/models/deepseek_v3"})
    check_strictly(model, {.tp = 3,
                           .dp = 2,
                           .sequence_parallel = true,
                           .zero = 3,
                           .cp = 2,
                           .ep = 2,
                           .recompute = true});
}

}  // namespace
}  // namespace goldshard::test
