#pragma once

#include <cstdint>
#include <type_traits>

#include <Eigen/Core>

#include <goldshard/core/error.hpp>
#include <goldshard/tensor/tensor.hpp>

// Copies to and from Eigen. No other header includes this one, so link Eigen3::Eigen to use it.
namespace goldshard {

namespace detail {

template <class Scalar>
using RowMajorMatrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class Scalar>
constexpr DType eigen_dtype() {
  if constexpr (std::is_same_v<Scalar, Eigen::half>) {
    return DType::f16;
  } else if constexpr (std::is_same_v<Scalar, Eigen::bfloat16>) {
    return DType::bf16;
  } else {
    return dtype_of<Scalar>();
  }
}

}  // namespace detail

/// The values of any matrix, array or expression, with their bits. A type that is a vector at
/// compile time gives one axis, and any other gives two.
template <class Derived>
[[nodiscard]] Tensor from_eigen(const Eigen::DenseBase<Derived>& x) {
  using Scalar = typename Derived::Scalar;
  const detail::RowMajorMatrix<Scalar> rows = x.derived().matrix();
  const Shape shape = Derived::IsVectorAtCompileTime ? Shape{x.size()} : Shape{x.rows(), x.cols()};
  return Tensor::from_bytes(shape, detail::eigen_dtype<Scalar>(), rows.data(),
                            x.size() * static_cast<std::int64_t>(sizeof(Scalar)));
}

/// `x` as a matrix, converted as by `cast`. One axis gives a column; more than two are refused.
template <class Scalar = float>
[[nodiscard]] Eigen::MatrixX<Scalar> to_eigen(const Tensor& x) {
  if (x.ndim() > 2) {
    throw InputError("to_eigen: " + describe(x) + " has more than two axes; reshape it first");
  }
  const Buffer bytes = cast(x, detail::eigen_dtype<Scalar>()).buffer();
  return Eigen::Map<const detail::RowMajorMatrix<Scalar>>(
      reinterpret_cast<const Scalar*>(bytes.data.get()), x.ndim() > 0 ? x.size(0) : 1,
      x.ndim() > 1 ? x.size(1) : 1);
}

}  // namespace goldshard
