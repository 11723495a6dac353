#pragma once

#include <optional>
#include <vector>

#include <goldshard/autodiff/variable.hpp>

// The differentiable forms of the tensor ops, with the same values and the same rules.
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
[[nodiscard]] Variable select(const Tensor& condition, const Variable& a, const Variable& b);
[[nodiscard]] Variable cast(const Variable& x, DType dtype);

[[nodiscard]] Variable sqrt(const Variable& x);
[[nodiscard]] Variable exp(const Variable& x);
[[nodiscard]] Variable log(const Variable& x);
[[nodiscard]] Variable tanh(const Variable& x);
[[nodiscard]] Variable erf(const Variable& x);
[[nodiscard]] Variable sin(const Variable& x);
[[nodiscard]] Variable cos(const Variable& x);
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
[[nodiscard]] Variable sum(const Variable& x);
[[nodiscard]] Variable sum(const Variable& x, int axis);
[[nodiscard]] Variable mean(const Variable& x);
[[nodiscard]] Variable mean(const Variable& x, int axis);
[[nodiscard]] Variable matmul(const Variable& a, const Variable& b);

/// x [..., In] times the transpose of weight [Out, In], plus bias [Out], as one sum.
[[nodiscard]] Variable linear(const Variable& x, const Variable& weight,
                              const std::optional<Variable>& bias = {});

// Views: in backward they move a gradient's terms and round nothing.
[[nodiscard]] Variable reshape(const Variable& x, const Shape& shape);
[[nodiscard]] Variable transpose(const Variable& x, int axis_a = -2, int axis_b = -1);
[[nodiscard]] Variable unsqueeze(const Variable& x, int axis);
/// Repeats axes of size one, and adds leading axes, as NumPy does. The gradient terms of all
/// repetitions join one sum.
[[nodiscard]] Variable broadcast_to(const Variable& x, const Shape& shape);
[[nodiscard]] Variable slice(const Variable& x, int axis, Range range);
[[nodiscard]] std::vector<Variable> split(const Variable& x, int axis,
                                          const std::vector<std::int64_t>& sizes);
[[nodiscard]] Variable take(const Variable& x, int axis, const Tensor& indices);
[[nodiscard]] Variable concatenate(const std::vector<Variable>& parts, int axis);
[[nodiscard]] Variable stack(const std::vector<Variable>& parts, int axis = 0);

}  // namespace goldshard
