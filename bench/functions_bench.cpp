// The correctly rounded elementary functions, and a quantized layer, on one thread.

#include <benchmark/benchmark.h>

#include <goldshard/core/threads.hpp>
#include <goldshard/nn/quantized_linear.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>

namespace goldshard {
namespace {

void function(benchmark::State& state, Tensor (*evaluate)(const Tensor&)) {
  const ScopedOpThreads one(1);
  const Tensor x = 4 * uniform({1 << 16}, {});
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(evaluate(x));
  state.SetItemsProcessed(state.iterations() * x.numel());
}
BENCHMARK_CAPTURE(function, exp, exp);
BENCHMARK_CAPTURE(function, log, log);
BENCHMARK_CAPTURE(function, tanh, tanh);
BENCHMARK_CAPTURE(function, erf, erf);
BENCHMARK_CAPTURE(function, sin, sin);
BENCHMARK_CAPTURE(function, cos, cos);
BENCHMARK_CAPTURE(function, sqrt, sqrt);

void quantized_linear(benchmark::State& state) {
  const ScopedOpThreads one(1);
  const QuantizedLinear layer(Linear("fc", 768, 3072));
  const Variable x = constant(normal({state.range(0), 768}, {}));
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(layer(x));
}
BENCHMARK(quantized_linear)->ArgName("rows")->Arg(1)->Arg(128)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace goldshard
