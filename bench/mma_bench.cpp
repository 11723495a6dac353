// The tensor-core model beside the exact product of the same operands, both on one thread.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <ctime>

#include <goldshard/core/threads.hpp>
#include <goldshard/nn/mma.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/sum.hpp>

namespace goldshard {
namespace {

template <class Work>
double cpu_seconds_of(Work work) {
  const std::clock_t start = std::clock();
  benchmark::DoNotOptimize(work());
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void mma_1024(benchmark::State& state, Hardware gpu, DType operands, DType result) {
  const ScopedOpThreads one(1);
  const Tensor a = cast(normal({1024, 1024}, {.name = "a"}), operands);
  const Tensor b = cast(normal({1024, 1024}, {.name = "b"}), operands);
  double modelled = 1e9;
  double exact = 1e9;
  for ([[maybe_unused]] auto iteration : state) {
    modelled =
        std::min(modelled, cpu_seconds_of([&] { return mma(a, b, gpu, {.dtype = result}); }));
    exact = std::min(exact, cpu_seconds_of([&] { return Sum::matmul(a, b).round(result); }));
  }
  state.counters["seconds"] = modelled;
  state.counters["times_exact"] = modelled / exact;
}

using enum Hardware;
using enum DType;
BENCHMARK_CAPTURE(mma_1024, v100_f16, v100, f16, f16)->Iterations(3);
BENCHMARK_CAPTURE(mma_1024, a100_tf32, a100, f32, f32)->Iterations(3);
BENCHMARK_CAPTURE(mma_1024, a100_bf16, a100, bf16, f32)->Iterations(3);
BENCHMARK_CAPTURE(mma_1024, h100_bf16, h100, bf16, f32)->Iterations(3);
BENCHMARK_CAPTURE(mma_1024, h100_e4m3, h100, f8e4m3, f32)->Iterations(3);
BENCHMARK_CAPTURE(mma_1024, b200_e4m3, b200, f8e4m3, f16)->Iterations(3);

}  // namespace
}  // namespace goldshard
