// The suites against kernels that have one fault each. `test_judge --no-skip -tc="*every mutant*"`
// tries them all, and prints the counts in docs/performance.md.

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <iostream>

#include "judge/tiled_kernels.hpp"

namespace goldshard::test {
namespace {

// Mutants that are still correct kernels.
const std::set<std::string> harmless{
    // No score is -inf without a mask, and no head is that wide.
    "attention: the test for an empty row, left out",
    "attention: the features, held in 16 bits",
    "rotary: the pairs, held in 16 bits",
    // That moves a weight by 1e-7 of itself.
    "adamw: the weight decay, 1% larger",
};

SuiteVerdict suite_on(const TiledKernel& kernel, Mutator& mutator, const std::string& choices) {
  const auto run = [&](const KernelCall& call) {
    Arguments arguments{call};
    kernel.run(arguments, mutator);
  };
  return check_kernel(kernel.op, run, choices);
}

std::vector<Mutation> mutations_of(const TiledKernel& kernel) {
  Mutator lister;
  CHECK(suite_on(kernel, lister, "cases=25"));
  return lister.possible;
}

std::string name_of(const TiledKernel& kernel, const Mutation& mutation) {
  return kernel.op + ": " + mutation.site + ", " + mutation.change;
}

// As `torch.testing.assert_close` on normal values, at the kernel's two plain sizes.
bool is_close(const TiledKernel& kernel, Mutator& mutator, double rtol, double atol) {
  bool all_close = true;
  const auto run = [&](const KernelCall& call) {
    Arguments arguments{call, true};
    try {
      kernel.run(arguments, mutator);
    } catch (const std::out_of_range&) {
      all_close = false;
    }
    const NamedTensors right = evaluate_op(kernel.op, call.inputs(), call.options());
    for (const std::string& name : arguments.results) {
      const float* found = &arguments.copies["new " + name][Memory<float>::room];
      for (const double value : right.at(name).to_vector())
        all_close &= std::abs(*found++ - value) <= atol + rtol * std::abs(value);
    }
  };
  for (const std::string& sizes : kernel.plain_sizes)
    (void)check_kernel(kernel.op, run, sizes + " case=1");
  return all_close;
}

TEST_CASE("the suites pass tiled kernels, and fail a sample of their mutants") {
  int number = 0;
  for (const TiledKernel& kernel : tiled_kernels()) {
    for (const Mutation& mutation : mutations_of(kernel)) {
      const std::string name = name_of(kernel, mutation);
      if (++number % 37 != 0 || harmless.contains(name)) continue;
      CAPTURE(name);
      Mutator mutator(mutation);
      const SuiteVerdict found = suite_on(kernel, mutator, "");
      CHECK(found.status == Status::fail);
      CHECK(suite_on(kernel, mutator, found.failing_case).status == Status::fail);
    }
  }
  CHECK(number > 200);
}

TEST_CASE("the suites find 99% of every mutant that is wrong" * doctest::skip()) {
  const char* seed = std::getenv("GOLDSHARD_SEED");  // NOLINT(concurrency-mt-unsafe)
  const std::string choices = std::string("seed=") + (seed == nullptr ? "0" : seed);
  // For wrong kernels and for correct ones: how many there are, and how many each test fails.
  std::array<std::array<int, 4>, 2> counts{};
  for (const TiledKernel& kernel : tiled_kernels()) {
    std::vector<Mutation> all = mutations_of(kernel);
    all.push_back({"nothing", 0, "changed"});
    for (const Mutation& mutation : all) {
      const std::string name = name_of(kernel, mutation);
      const bool is_right = &mutation == &all.back() || harmless.contains(name);
      Mutator mutator(mutation);
      const SuiteVerdict found = suite_on(kernel, mutator, choices);
      if (is_right) CHECK_MESSAGE(found, name);
      if (!is_right && found) std::cout << "Missed " << name << std::endl;
      auto& row = counts[is_right ? 1 : 0];
      row[0] += 1;
      row[1] += found.status == Status::fail ? 1 : 0;
      row[2] += is_close(kernel, mutator, 1.3e-6, 1e-5) ? 0 : 1;
      row[3] += is_close(kernel, mutator, 1e-2, 1e-2) ? 0 : 1;
    }
  }
  std::cout << "| Kernels | Count | The suite | Default tolerances | 0.01 |\n";
  for (const auto& row : counts) {
    std::cout << (&row == counts.data() ? "| wrong" : "| correct");
    for (const int count : row) std::cout << " | " << count;
    std::cout << " |\n";
  }
  CHECK(counts[0][0] >= 200);
  CHECK(counts[0][1] >= 0.99 * counts[0][0]);
}

}  // namespace
}  // namespace goldshard::test
