#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

// The f64 matrix product that estimates an exact one. Its order of addition is free, because the
// error bound holds for any; so the choice of kernel changes the speed and never a result.
namespace goldshard {

/// Rows of a left operand or columns of a right one. Element k of line i is
/// `data[i * line_stride + k * step]`.
template <class T>
struct Lines {
  const T* data;
  std::int64_t count;
  std::int64_t line_stride;
  std::int64_t step;
};

/// Long products are cut into chunks of about this depth, which fit the cache and keep the bound
/// tight.
inline constexpr std::int64_t gemm_depth = 192;

/// One chunk of a product.
template <class T>
struct ChunkOf {
  Lines<T> a;
  Lines<T> b;
  std::int64_t depth;
  /// [a.count, b.count]. Each dot product is summed on its own, and then stored or added here.
  double* product;
  bool overwrite;
  /// Each f32 line's sum of squares is added to these.
  double* a_squares;
  double* b_squares;
};
using GemmChunk = ChunkOf<float>;

struct GemmKernel {
  std::string_view name;
  void (*run)(const GemmChunk&);
  /// For the judges. The last bits of its result do depend on the kernel.
  void (*run_f64)(const ChunkOf<double>&);
};

/// The kernels that this processor can run, fastest first. The last is always Eigen's.
[[nodiscard]] const std::vector<GemmKernel>& gemm_kernels();

template <class T>
void eigen_chunk(const ChunkOf<T>& chunk);

/// An ordinary f64 product, written to `product` [a.count, b.count].
void eigen_gemm(Lines<double> a, Lines<double> b, std::int64_t depth, double* product);

}  // namespace goldshard
