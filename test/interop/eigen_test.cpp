#include <goldshard/interop/eigen.hpp>

#include <doctest/doctest.h>

#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

namespace goldshard {
namespace {

const Shape two_by_three{2, 3};

TEST_CASE("from_eigen follows rows and columns, not the order in memory") {
  const Eigen::MatrixXf m{{1, 2, 3}, {4, -0.0F, 6}};
  CHECK(same_bits(from_eigen(m), Tensor(two_by_three, {1, 2, 3, 4, -0.0, 6})));
  CHECK(same_bits(from_eigen(m.rightCols(2).array() * 2), Tensor({2, 2}, {4, 6, -0.0, 12})));
  CHECK(same_bits(from_eigen(m.col(2)), Tensor({2}, {3, 6})));
  CHECK(same_bits(from_eigen(Eigen::MatrixXi(0, 3)), zeros({0, 3}, DType::i32)));
}

TEST_CASE("to_eigen takes views, vectors and scalars") {
  const Tensor x(two_by_three, {1, 2, 3, 4, 5, 6});
  CHECK(to_eigen(transpose(x)) == Eigen::MatrixXf{{1, 4}, {2, 5}, {3, 6}});
  CHECK(to_eigen(Tensor({2}, {7, 8})) == Eigen::MatrixXf{{7}, {8}});
  CHECK(to_eigen(full({}, 9))(0, 0) == 9);
  CHECK_THROWS_WITH_AS((void)to_eigen(zeros({1, 2, 3})),
                       "to_eigen: f32[1, 2, 3] has more than two axes; reshape it first",
                       InputError);
}

TEST_CASE("16-bit floats keep their bits, and narrowing rounds once") {
  const Tensor x(two_by_three, {0.1, -0.0, 3e-6, 4, 5, 65504}, DType::f16);
  CHECK(same_bits(from_eigen(to_eigen<Eigen::half>(x)), x));

  // Just above a tie, which a detour through f32 would turn into one.
  const Tensor wide = full({1, 1}, 1 + 0x1p-8 + 0x1p-40, DType::f64);
  CHECK(same_bits(from_eigen(to_eigen<Eigen::bfloat16>(wide)),
                  full({1, 1}, 1 + 0x1p-7, DType::bf16)));
}

}  // namespace
}  // namespace goldshard
