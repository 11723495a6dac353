#pragma once

#include <functional>
#include <string_view>

#include <goldshard/autodiff/variable.hpp>

// What the forms of RMS norm share.
namespace goldshard {

/// Throws InputError unless `row` fits the last axis of `x`.
[[nodiscard]] Tensor widened_row(std::string_view op, const Variable& row, const Variable& x);

/// The mean of a · b along the last axis, which stays, with size 1.
using RowMean = std::function<Tensor(const Tensor& a, const Tensor& b)>;

/// `gain` is the widened `weight`, plus any constant.
[[nodiscard]] Variable rms_norm_with(const RowMean& mean_of, const Variable& x,
                                     const Variable& weight, const Tensor& gain, double eps);

}  // namespace goldshard
