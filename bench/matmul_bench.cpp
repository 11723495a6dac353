// Exact matmul beside Eigen's f64 GEMM, both on one thread.

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // False alarms inside AVX-512 intrinsics.
#endif

#include <benchmark/benchmark.h>

#include <Eigen/Core>
#include <algorithm>
#include <ctime>
#include <string>

#include <goldshard/core/threads.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {
namespace {

struct Case {
  std::string data;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::int64_t batch = 1;
};

std::pair<Tensor, Tensor> operands(const Case& c) {
  const Tensor a = normal({c.batch, c.m, c.k}, {.name = "a"});
  const Tensor b = normal({c.batch, c.k, c.n}, {.name = "b"});
  if (c.data == "bf16") return {cast(a, DType::bf16), cast(b, DType::bf16)};
  if (c.data == "softmax_gradient") {
    const Tensor is_label = equal(arange(c.k), random_integers({c.m, 1}, c.k, {}));
    return {softmax(constant(a)).value() - cast(is_label, DType::f32), b};
  }
  if (c.data == "sparse") {
    const auto thin = [](const Tensor& x, const char* name) {
      return select(less(uniform(x.shape(), {.seed = 1, .name = name}), 0.03), x, 0);
    };
    return {thin(a, "a"), thin(b, "b")};
  }
  if (c.data == "cancelling") {
    const Tensor left = slice(a, 2, {0, c.k / 2});
    const Tensor right = slice(b, 1, {0, c.k / 2});
    return {concatenate({left, -left}, 2), concatenate({right, right}, 1)};
  }
  return {a, b};
}

// Processor time, which other programs disturb less than they do the clock.
template <class Work>
double seconds_of(Work work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// The two alternate in every iteration, so that a noisy machine slows both.
void matmul_beside_eigen(benchmark::State& state, const Case& c) {
  const ScopedOpThreads one(1);
  const auto pair = operands(c);
  const std::vector<double> a = pair.first.to_vector();
  const std::vector<double> b = pair.second.to_vector();
  Eigen::MatrixXd product(c.n, c.m);
  std::vector<double> ratios;
  for ([[maybe_unused]] auto iteration : state) {
    const double exact = seconds_of(
        [&] { benchmark::DoNotOptimize(Sum::matmul(pair.first, pair.second).round(DType::f32)); });
    const double eigen = seconds_of([&] {
      using Matrix = Eigen::Map<const Eigen::MatrixXd>;
      for (std::int64_t i = 0; i < c.batch; ++i) {
        product.noalias() =
            Matrix(&b[i * c.k * c.n], c.n, c.k) * Matrix(&a[i * c.m * c.k], c.k, c.m);
        benchmark::DoNotOptimize(product.data());
      }
    });
    state.SetIterationTime(exact);
    ratios.push_back(exact / eigen);
  }
  state.counters["over_eigen"] = median(ratios);
  state.counters["flops"] = benchmark::Counter(static_cast<double>(2 * c.batch * c.m * c.n * c.k),
                                               benchmark::Counter::kIsIterationInvariantRate);
}

const bool registered = [] {
  for (const Case& c : {Case{"normal", 1024, 1024, 1024},
                        {"normal", 128, 768, 3072},
                        {"normal", 768, 3072, 128},
                        {"softmax_gradient", 128, 768, 50257},
                        {"bf16", 768, 3072, 128},
                        {"bf16", 128, 768, 3072},
                        {"sparse", 512, 512, 512},
                        {"cancelling", 256, 256, 1024},
                        {"attention", 128, 128, 64, 12},
                        {"one_row", 1, 3072, 768}}) {
    const std::string name = "matmul/" + c.data + "/" + std::to_string(c.m) + "x" +
                             std::to_string(c.n) + "x" + std::to_string(c.k);
    benchmark::RegisterBenchmark(name.c_str(), matmul_beside_eigen, c)
        ->UseManualTime()
        ->Unit(benchmark::kMillisecond);
  }
  return true;
}();

}  // namespace
}  // namespace goldshard
