// A backend's own test, with no file and no tolerance. With CUDA, `my_rms_norm` would copy its
// inputs to the device, launch the kernel, and copy the result back.

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <cmath>
#include <iostream>
#include <vector>

#include <goldshard/goldshard.hpp>

using namespace goldshard;

namespace {

// Of x [rows, width], in f32.
Tensor my_rms_norm(const Tensor& x, float eps) {
  std::vector<float> values = x.to_vector<float>();
  const std::int64_t width = x.size(1);
  for (auto row = values.begin(); row != values.end(); row += width) {
    float squares = 0;
    for (std::int64_t i = 0; i < width; ++i) squares += row[i] * row[i];
    const float scale = 1 / std::sqrt(squares / static_cast<float>(width) + eps);
    for (std::int64_t i = 0; i < width; ++i) row[i] *= scale;
  }
  return Tensor::from_vector(x.shape(), values);
}

}  // namespace

TEST_CASE("my RMS norm is right, and would not be with another epsilon") {
  const Tensor x = normal({32, 512}, {.seed = 1}) * 0.05;

  CHECK(judge("rms_norm", {{"x", x}}, {{"out", my_rms_norm(x, 1e-5F)}}, {{"eps", 1e-5}}));

  const Verdict wrong =
      judge("rms_norm", {{"x", x}}, {{"out", my_rms_norm(x, 1e-6F)}}, {{"eps", 1e-5}});
  std::cout << wrong;
  CHECK_FALSE(wrong);
  CHECK(wrong.tensors[0].cause == "epsilon");
}
