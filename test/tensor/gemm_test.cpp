#include "tensor/gemm.hpp"

#include "support/checks.hpp"

namespace goldshard::test {
namespace {

// Small whole numbers, whose products and sums are exact in any order.
std::vector<float> whole_numbers(std::int64_t count, std::uint64_t seed) {
  return (random_integers({count}, 19, {.seed = seed}) - 9).to_vector<float>();
}

double dot(const Lines<float>& a, std::int64_t i, const Lines<float>& b, std::int64_t j,
           std::int64_t depth) {
  double total = 0;
  for (std::int64_t k = 0; k < depth; ++k)
    total += a.data[i * a.line_stride + k * a.step] * b.data[j * b.line_stride + k * b.step];
  return total;
}

void check_kernel(const GemmKernel& kernel, const Lines<float>& a, const Lines<float>& b,
                  std::int64_t depth) {
  std::vector<double> product(a.count * b.count, 99);
  std::vector<double> a_squares(a.count);
  std::vector<double> b_squares(b.count);
  for (const bool overwrite : {true, false})
    kernel.run({a, b, depth, product.data(), overwrite, a_squares.data(), b_squares.data()});
  int wrong = 0;
  for (std::int64_t i = 0; i < a.count; ++i) {
    wrong += a_squares[i] != 2 * dot(a, i, a, i, depth) ? 1 : 0;
    for (std::int64_t j = 0; j < b.count; ++j)
      wrong += product[i * b.count + j] != 2 * dot(a, i, b, j, depth) ? 1 : 0;
  }
  for (std::int64_t j = 0; j < b.count; ++j)
    wrong += b_squares[j] != 2 * dot(b, j, b, j, depth) ? 1 : 0;
  CHECK(wrong == 0);
}

TEST_CASE("every kernel that this processor runs gives the product and the squared norms") {
  for (const GemmKernel& kernel : gemm_kernels()) {
    MESSAGE("kernel: ", std::string(kernel.name));
    for (const Shape& mkn : {Shape{1, 1, 1},
                             {1, 70, 53},
                             {2, 9, 30},
                             {8, 16, 24},
                             {4, 7, 16},
                             {9, 8, 29},
                             {8, 12, 64},
                             {19, 23, 131},
                             {5, gemm_depth, 25}}) {
      const std::int64_t depth = mkn[1];
      const auto x = whole_numbers(2 * mkn[0] * depth, 1);
      const auto y = whole_numbers(2 * mkn[2] * depth, 2);
      const auto layouts = [&](const std::vector<float>& values, std::int64_t count) {
        return std::vector<Lines<float>>{{values.data(), count, depth, 1},
                                         {values.data(), count, 1, count},
                                         {values.data(), count, 2 * depth, 2}};
      };
      INFO(to_string(mkn));
      for (const auto& a : layouts(x, mkn[0])) {
        for (const auto& b : layouts(y, mkn[2])) check_kernel(kernel, a, b, depth);
      }
    }
  }
  CHECK(gemm_kernels().back().name == "eigen");
}

}  // namespace
}  // namespace goldshard::test
