// Whole training steps, on all cores.

#include <benchmark/benchmark.h>

#include <goldshard/comm/run_ranks.hpp>

#include "core/text.hpp"
#include "models/trainer.hpp"

namespace goldshard {
namespace {

struct Case {
  std::string name;
  std::int64_t layers;
  std::int64_t width;
  std::int64_t vocabulary;
  BatchOptions batch;
  Layout layout = {};
};

Job gpt2_job(const Case& c) {
  const ModelConfig config = parse_config(
      text(R"({"model_type": "gpt2", "n_layer": )", c.layers, R"(, "n_embd": )", c.width,
           R"(, "n_head": )", c.width / 64, R"(, "vocab_size": )", c.vocabulary, "}"),
      c.name);
  return {with_random_weights(config, 0), open_batches(c.batch, config, 0)};
}

void training_step(benchmark::State& state, const Case& c) {
  const Job job = gpt2_job(c);
  run_ranks(c.layout.ranks(), [&](const Group& world) {
    Trainer trainer(job, c.layout, world);
    std::int64_t number = 0;
    trainer.step(number++);  // The first step faults its memory in.
    // Rank 0 keeps the time, and tells the others whether there is another step.
    while (broadcast(full({}, world.is_main() && state.KeepRunning() ? 1 : 0), world).item() != 0)
      trainer.step(number++);
  });
}

const bool registered = [] {
  const BatchOptions one_row{.batch = 1, .seq = 128};
  const BatchOptions four_rows{.batch = 4, .seq = 128};
  const BatchOptions small{.batch = 2, .seq = 64};
  for (const Case& c : {Case{"gpt2_1x128", 12, 768, 50257, one_row},
                        {"gpt2_1x128_tp2", 12, 768, 50257, one_row, {.tp = 2}},
                        {"gpt2_2x128", 12, 768, 50257, {.batch = 2, .seq = 128}},
                        {"gpt2_2x128_dp2", 12, 768, 50257, {.batch = 2, .seq = 128}, {.dp = 2}},
                        {"four_layers_4x128", 4, 768, 50257, four_rows},
                        {"four_layers_4x128_tp2", 4, 768, 50257, four_rows, {.tp = 2}},
                        {"four_layers_4x128_dp2", 4, 768, 50257, four_rows, {.dp = 2}},
                        {"scale_base", 2, 256, 256, small},
                        {"scale_tokens", 2, 256, 256, {.batch = 20, .seq = 64}},
                        {"scale_layers", 20, 256, 256, small},
                        {"scale_2_ranks", 2, 256, 256, {.batch = 4, .seq = 64}, {.dp = 2}},
                        {"scale_20_ranks", 2, 256, 256, {.batch = 40, .seq = 64}, {.dp = 20}}}) {
    benchmark::RegisterBenchmark(("step/" + c.name).c_str(), training_step, c)
        ->Iterations(3)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }
  return true;
}();

}  // namespace
}  // namespace goldshard
