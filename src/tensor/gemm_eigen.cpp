// The portable GEMM kernel, and the check on the others.

// g++ 12 warns falsely inside its own AVX-512 intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

// A program may use Eigen too, built with other flags. Renaming ours keeps the linker from
// mixing the two.
#define Eigen GoldshardEigen  // NOLINT(readability-identifier-naming)
#include <Eigen/Core>

#include "tensor/gemm.hpp"

namespace goldshard {
namespace {

using Matrix = Eigen::MatrixXd;

// [depth, lines]
template <class T>
Matrix widened(const Lines<T>& lines, std::int64_t depth) {
  Matrix matrix(depth, lines.count);
  for (std::int64_t i = 0; i < lines.count; ++i) {
    for (std::int64_t k = 0; k < depth; ++k)
      matrix(k, i) = lines.data[i * lines.line_stride + k * lines.step];
  }
  return matrix;
}

void add_squares(const Matrix& lines, double* squares) {
  for (Eigen::Index i = 0; i < lines.cols(); ++i) squares[i] += lines.col(i).squaredNorm();
}

}  // namespace

template <class T>
void eigen_chunk(const ChunkOf<T>& chunk) {
  const Matrix a = widened(chunk.a, chunk.depth);
  const Matrix b = widened(chunk.b, chunk.depth);
  if constexpr (std::is_same_v<T, float>) {
    add_squares(a, chunk.a_squares);
    add_squares(b, chunk.b_squares);
  }
  Eigen::Map<Matrix> product(chunk.product, chunk.b.count, chunk.a.count);
  if (chunk.overwrite) product.setZero();
  // Eigen is column-major, so its bᵀa has the memory layout of our row-major result.
  product += Matrix(b.transpose() * a);
}
template void eigen_chunk(const ChunkOf<float>&);
template void eigen_chunk(const ChunkOf<double>&);

void eigen_gemm(Lines<double> a, Lines<double> b, std::int64_t depth, double* product) {
  Eigen::Map<Matrix>(product, b.count, a.count).noalias() =
      widened(b, depth).transpose() * widened(a, depth);
}

}  // namespace goldshard
