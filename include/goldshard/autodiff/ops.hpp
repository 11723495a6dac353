#pragma once

#include <optional>
#include <vector>

#include <goldshard/autodiff/variable.hpp>

// Differentiable ops. Those named like a tensor op have its values and its rules: shapes broadcast
// as in NumPy, dtypes must agree, and a plain number is first rounded to the dtype.
namespace goldshard {

[[nodiscard]] Variable operator+(const Variable& a, const Variable& b);
[[nodiscard]] Variable operator-(const Variable& a, const Variable& b);
[[nodiscard]] Variable operator*(const Variable& a, const Variable& b);
[[nodiscard]] Variable operator/(const Variable& a, const Variable& b);
[[nodiscard]] Variable operator+(const Variable& a, double b);
[[nodiscard]] Variable operator-(const Variable& a, double b);
[[nodiscard]] Variable operator*(const Variable& a, double b);
[[nodiscard]] Variable operator/(const Variable& a, double b);
[[nodiscard]] Variable operator+(double a, const Variable& b);
[[nodiscard]] Variable operator-(double a, const Variable& b);
[[nodiscard]] Variable operator*(double a, const Variable& b);
[[nodiscard]] Variable operator/(double a, const Variable& b);
[[nodiscard]] Variable operator-(const Variable& x);
/// `a` where the boolean `condition` holds, and `b` elsewhere.
[[nodiscard]] Variable select(const Tensor& condition, const Variable& a, const Variable& b);
/// Rounds to `dtype`. If that is no float type, the result is a constant.
[[nodiscard]] Variable cast(const Variable& x, DType dtype);

[[nodiscard]] Variable sqrt(const Variable& x);
[[nodiscard]] Variable exp(const Variable& x);
[[nodiscard]] Variable log(const Variable& x);
[[nodiscard]] Variable tanh(const Variable& x);
[[nodiscard]] Variable erf(const Variable& x);
[[nodiscard]] Variable sin(const Variable& x);
[[nodiscard]] Variable cos(const Variable& x);
/// 1 / (1 + exp(-x)).
[[nodiscard]] Variable sigmoid(const Variable& x);

/// 1 / sqrt(x).
[[nodiscard]] Variable rsqrt(const Variable& x);
/// x to the power `exponent`, which must be finite. A negative x gives NaN unless the exponent is
/// an integer. With an exponent of 0, the result is 1 and the gradient is 0 for every x.
[[nodiscard]] Variable pow(const Variable& x, double exponent);
/// The magnitude of x. The gradient at 0 is 0, as in PyTorch.
[[nodiscard]] Variable abs(const Variable& x);
/// x, limited to the range from `low` to `high`, which may be infinite. The gradient passes only
/// strictly inside the range, as in PyTorch 2.16. Throws InputError unless low ≤ high.
[[nodiscard]] Variable clamp(const Variable& x, double low, double high);
/// The larger of each pair. Equal elements get half of the gradient each, as in PyTorch.
[[nodiscard]] Variable maximum(const Variable& a, const Variable& b);
/// The same with a number, which is first rounded to the dtype of `a`.
[[nodiscard]] Variable maximum(const Variable& a, double b);
/// The smaller of each pair. Equal elements get half of the gradient each, as in PyTorch.
[[nodiscard]] Variable minimum(const Variable& a, const Variable& b);
/// The same with a number, which is first rounded to the dtype of `a`.
[[nodiscard]] Variable minimum(const Variable& a, double b);

/// The largest element along `axis`, which is removed. Among equals the first gets all of the
/// gradient, as in `torch.max(x, dim)`; `torch.amax` would share it.
[[nodiscard]] Variable max(const Variable& x, int axis);
/// The same for the smallest.
[[nodiscard]] Variable min(const Variable& x, int axis);
/// The exact sum of all elements, rounded once.
[[nodiscard]] Variable sum(const Variable& x);
/// The same along `axis`, which is removed.
[[nodiscard]] Variable sum(const Variable& x, int axis);
/// The exact mean of all elements, rounded once. Throws InputError if there are none.
[[nodiscard]] Variable mean(const Variable& x);
/// The same along `axis`, which is removed.
[[nodiscard]] Variable mean(const Variable& x, int axis);
/// a [..., M, K] times b [K, N] or [..., K, N], giving [..., M, N].
[[nodiscard]] Variable matmul(const Variable& a, const Variable& b);

/// x [..., In] times the transpose of weight [Out, In], plus bias [Out], as one sum.
[[nodiscard]] Variable linear(const Variable& x, const Variable& weight,
                              const std::optional<Variable>& bias = {});

/// One size may be -1, to be inferred. This and the ops below are views: in backward they move a
/// gradient's terms, and round nothing.
[[nodiscard]] Variable reshape(const Variable& x, const Shape& shape);
/// Swaps two axes, by default the last two.
[[nodiscard]] Variable transpose(const Variable& x, int axis_a = -2, int axis_b = -1);
/// Adds an axis of size one, which becomes axis number `axis`.
[[nodiscard]] Variable unsqueeze(const Variable& x, int axis);
/// Repeats axes of size one, and adds leading axes, as NumPy does. The gradient terms of all
/// repetitions join one sum.
[[nodiscard]] Variable broadcast_to(const Variable& x, const Shape& shape);
/// The indices `range` of `axis`.
[[nodiscard]] Variable slice(const Variable& x, int axis, Range range);
/// Pieces of the given sizes, which must add up to the size of `axis`.
[[nodiscard]] std::vector<Variable> split(const Variable& x, int axis,
                                          const std::vector<std::int64_t>& sizes);
/// Looks up integer `indices` along `axis`, whose place their shape takes. They may repeat.
[[nodiscard]] Variable take(const Variable& x, int axis, const Tensor& indices);
/// Joins the parts along an axis that they have.
[[nodiscard]] Variable concatenate(const std::vector<Variable>& parts, int axis);
/// Joins parts of one shape along a new axis.
[[nodiscard]] Variable stack(const std::vector<Variable>& parts, int axis = 0);

}  // namespace goldshard
