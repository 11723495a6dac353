// A kernel on all of an op's hard cases. With CUDA, `my_softmax` would copy its input to the
// device, launch the kernel, and copy the result back.

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include <goldshard/kernels/suite.hpp>

using namespace goldshard;

namespace {

// The maximum must start at -inf. Starting at 0 is a usual slip, which normal inputs never show.
void my_softmax(const float* x, float* y, std::int64_t rows, std::int64_t n, float start) {
  for (; rows > 0; --rows, x += n, y += n) {
    const float top = std::max(start, *std::max_element(x, x + n));
    float total = 0;
    for (std::int64_t i = 0; i < n; ++i) total += y[i] = std::exp(x[i] - top);
    for (std::int64_t i = 0; i < n; ++i) y[i] /= total;
  }
}

}  // namespace

TEST_CASE("my softmax is right") {
  CHECK(check_kernel("softmax", [](const KernelCall& call) {
    my_softmax(call.input<float>("x"), call.result<float>("out"), call.size("rows"), call.size("N"),
               -HUGE_VALF);
  }));
}

TEST_CASE("the suite finds a maximum that starts at zero") {
  const SuiteVerdict found = check_kernel("softmax", [](const KernelCall& call) {
    my_softmax(call.input<float>("x"), call.result<float>("out"), call.size("rows"), call.size("N"),
               0);
  });
  std::cout << found;
  CHECK(found.status == Status::fail);
}
