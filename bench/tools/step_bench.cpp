// Whole training steps and decoding, on all cores, with GPT-2's sizes and random weights.

#include <benchmark/benchmark.h>

#include <chrono>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/run_ranks.hpp>

#include "core/text.hpp"
#include "train/generate.hpp"
#include "train/trainer.hpp"

namespace goldshard {
namespace {

// Drawing 124 million normal values would take longer than the steps, so they repeat.
ModelSource gpt2(std::int64_t layers) {
  const ModelConfig config =
      parse_config(text(R"({"model_type": "gpt2", "n_layer": )", layers, "}"), "gpt2");
  return {config,
          [random = with_random_weights(config, 0)](const std::string& name, const Slice& part) {
            const Shape shape = part.local_shape();
            if (shape.size() == 1) return random.read(name, part);
            const std::int64_t period = 100'003;
            const Tensor values = random.read(name, Slice({1, period}));
            const Tensor repeated =
                reshape(broadcast_to(values, {numel(shape) / period + 1, period}), {-1});
            return reshape(slice(repeated, 0, {0, numel(shape)}), shape);
          }};
}

void training_step(benchmark::State& state, const std::function<ModelSource()>& open,
                   std::int64_t batch, std::int64_t seq, const Layout& layout,
                   const Recipe& recipe) {
  const ModelSource model = open();
  const Job job{model, open_batches({.batch = batch, .seq = seq}, model.config, 0), recipe};
  run_ranks(layout.ranks(), [&](const Group& world) {
    Trainer trainer(job, layout, world);
    trainer.step(0);  // The first step faults its memory in.
    // Rank 0 keeps the time, and tells the others whether there is another step.
    const auto goes_on = [&] {
      return broadcast(full({}, world.is_main() && state.KeepRunning() ? 1 : 0), world).item() != 0;
    };
    for (std::int64_t number = 1; goes_on(); ++number) trainer.step(number);
  });
}

// The time from one token to the next, without loading and the prompt.
void token(benchmark::State& state, const std::optional<Quantization>& quantization) {
  constexpr std::int64_t count = 32;
  std::vector<std::chrono::steady_clock::time_point> times(count + 1);
  const auto note = [&](std::int64_t done) { times.at(done) = std::chrono::steady_clock::now(); };
  for ([[maybe_unused]] auto iteration : state) {
    (void)generate(gpt2(12), {},
                   {.prompt = {1, 2, 3},
                    .new_tokens = count,
                    .quantization = quantization,
                    .on_progress = note});
    state.SetIterationTime(std::chrono::duration<double>(times[count] - times[1]).count() /
                           (count - 1));
  }
}
BENCHMARK_CAPTURE(token, gpt2, std::nullopt)
    ->Iterations(1)
    ->UseManualTime()
    ->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(token, gpt2_4_bits, Quantization{.bits = 4})
    ->Iterations(1)
    ->UseManualTime()
    ->Unit(benchmark::kMillisecond);

ModelSource long_llama() {
  return with_random_weights(
      read_config(std::filesystem::path(__FILE__).parent_path() / "../long-llama.json"), 0);
}
BENCHMARK_CAPTURE(training_step, long, long_llama, 1, 4096, Layout{}, Recipe{})
    ->Name("step/long")
    ->Iterations(1)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

void add_steps(const std::string& name, std::int64_t layers, std::int64_t batch) {
  for (const auto& [suffix, layout] :
       {std::pair{"", Layout{}}, {"_tp2", {.tp = 2}}, {"_dp2", {.dp = 2}}}) {
    benchmark::RegisterBenchmark(
        text("step/", name, suffix).c_str(), training_step, [=] { return gpt2(layers); }, batch,
        128, layout, Recipe{})
        ->Iterations(3)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }
}

void add_precisions() {
  const auto add = [](const std::string& name, const Recipe& recipe) {
    benchmark::RegisterBenchmark(text("step/short_", name).c_str(), training_step, long_llama, 4,
                                 128, Layout{}, recipe)
        ->Iterations(5)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  };
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16})
    add(to_string(dtype), {.dtype = dtype});
  for (const LinearFormat format : linear_formats)
    add(to_string(format), {.dtype = DType::bf16, .linear_format = format});
}

[[maybe_unused]] const bool added =
    (add_steps("gpt2_1x128", 12, 1), add_steps("four_layers_4x128", 4, 4), add_precisions(), true);

}  // namespace
}  // namespace goldshard
