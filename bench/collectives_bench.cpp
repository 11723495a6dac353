// Every collective on threads, with its checks on. The arguments are ranks and bytes of f32.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {
namespace {

using Collective = std::function<void(const Tensor&, const Group&)>;

// Times batches of calls inside a running world, as MPI's benchmarks do, and takes the slowest
// rank.
void time_collective(benchmark::State& state, const Collective& collective) {
  const int ranks = static_cast<int>(state.range(0));
  const std::int64_t bytes = state.range(1);
  const std::int64_t batch = std::clamp<std::int64_t>((256 << 20) / bytes, 1, 10'000);
  const auto program = [&](const Group& world) {
    const Tensor x = normal({bytes / 4}, {.step = world.rank()});
    for (int i = 0; i < 3; ++i) collective(x, world);
    barrier(world);
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t i = 0; i < batch; ++i) collective(x, world);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  while (state.KeepRunningBatch(batch)) {
    const std::vector<double> seconds = run_ranks(ranks, program);
    state.SetIterationTime(*std::max_element(seconds.begin(), seconds.end()));
  }
  state.SetBytesProcessed(state.iterations() * bytes);
}

void add(const std::string& name, const std::vector<std::int64_t>& bytes,
         const Collective& collective) {
  benchmark::RegisterBenchmark(name.c_str(), time_collective, collective)
      ->ArgsProduct({{2, 4}, bytes})
      ->ArgNames({"ranks", "bytes"})
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

bool add_all() {
  using X = const Tensor&;
  using G = const Group&;
  const std::vector<std::int64_t> bytes{1 << 20};
  add("all_reduce/exact", {4, 64 << 10, 1 << 20, 16 << 20},
      [](X x, G g) { (void)all_reduce(x, g); });
  for (const Algorithm algorithm :
       {Algorithm::ring, Algorithm::tree, Algorithm::one_shot, Algorithm::two_shot}) {
    add("all_reduce/" + to_string(algorithm), bytes,
        [=](X x, G g) { (void)all_reduce(x, g, {.algorithm = algorithm}); });
  }
  add("all_reduce/sum_of_terms", bytes,
      [](X x, G g) { (void)Sum(x).partial_over(g).round(DType::f32); });
  add("reduce", bytes, [](X x, G g) { (void)reduce(x, g); });
  add("reduce_scatter", bytes, [](X x, G g) { (void)reduce_scatter(x, g); });
  add("broadcast", bytes, [](X x, G g) { (void)broadcast(x, g); });
  add("all_gather", bytes, [](X x, G g) { (void)all_gather(x, g); });
  add("gather", bytes, [](X x, G g) { (void)gather(x, g); });
  add("scatter", bytes, [](X x, G g) { (void)scatter(reshape(x, {g.size(), -1}), g); });
  add("all_to_all", bytes, [](X x, G g) { (void)all_to_all(x, g); });
  add("send_receive", bytes,
      [](X x, G g) { (void)send_receive(x, g, g.rank() ^ 1, g.rank() ^ 1); });
  add("barrier", {4}, [](X, G g) { barrier(g); });
  return true;
}

[[maybe_unused]] const bool added = add_all();

}  // namespace
}  // namespace goldshard
