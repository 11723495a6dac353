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
[[nodiscard]] Variable slice(const Variable& x, int axis, Range range);
[[nodiscard]] std::vector<Variable> split(const Variable& x, int axis,
                                          const std::vector<std::int64_t>& sizes);
[[nodiscard]] Variable take(const Variable& x, int axis, const Tensor& indices);
[[nodiscard]] Variable concatenate(const std::vector<Variable>& parts, int axis);
[[nodiscard]] Variable stack(const std::vector<Variable>& parts, int axis = 0);

}  // namespace goldshard
