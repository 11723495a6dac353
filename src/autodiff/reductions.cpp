#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/broadcast.hpp"
#include "autodiff/linear.hpp"
#include "core/indexing.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// [..., C] as [N, C].
Tensor as_rows(const Tensor& x) {
  return reshape(x, {numel(without_axis(x.shape(), -1)), x.size(-1)});
}

}  // namespace

Variable sum(const Variable& x, int axis) {
  return record("sum", sum(x.value(), axis), {x}, [axis, shape = x.shape()](const Tensor& dy) {
    return Gradients{Sum(broadcast_to(unsqueeze(dy, axis), shape))};
  });
}

Variable mean(const Variable& x, int axis) {
  return record("mean", mean(x.value(), axis), {x}, [axis, x = x.value()](const Tensor& dy) {
    const Tensor share =
        full(x.shape(), 1 / static_cast<double>(x.size(axis)), wide_dtype(x.dtype()));
    return Gradients{Sum::product(unsqueeze(dy, axis), share)};
  });
}

Variable sum(const Variable& x) {
  return sum(reshape(x, {x.value().numel()}), 0);
}
Variable mean(const Variable& x) {
  return mean(reshape(x, {x.value().numel()}), 0);
}

Variable matmul(const Variable& a, const Variable& b) {
  return record("matmul", matmul(a.value(), b.value()), {a, b},
                [a = a.value(), b = b.value()](const Tensor& dy) {
                  const bool b_is_shared = b.ndim() == 2;
                  return Gradients{Sum::matmul(dy, transpose(b)),
                                   b_is_shared ? Sum::matmul(transpose(as_rows(a)), as_rows(dy))
                                               : Sum::matmul(transpose(a), dy)};
                });
}

Variable linear(const Variable& x, const Variable& weight, const std::optional<Variable>& bias,
                const LinearEnds& ends) {
  const Tensor w = weight.value();
  require_same_dtype("linear", x.value(), w);
  if (bias) require_same_dtype("linear", w, bias->value());
  if (w.ndim() != 2 || x.shape().empty() || x.shape().back() != w.size(1)) {
    refuse("linear: the input ", describe(x.value()), " does not fit the weight ", describe(w),
           ", which is [out, in]");
  }
  if (bias && bias->shape() != Shape{w.size(0)}) {
    refuse("linear: the bias ", describe(bias->value()), " does not fit the weight ", describe(w));
  }
  const Sum product = Sum::matmul(x.value(), transpose(w));
  const Sum offset =
      bias ? Sum(broadcast_to(bias->value(), product.shape())) : Sum::zero(product.shape());

  auto derivative = [x = x.value(), w, has_bias = bias.has_value(),
                     whole = ends.whole_gradient](const Tensor& seen) {
    const Tensor dy = whole ? whole(seen) : seen;
    Gradients gradients{Sum::matmul(dy, w),                                // dx [..., In]
                        Sum::matmul(transpose(as_rows(dy)), as_rows(x))};  // dw [Out, In]
    if (has_bias) gradients.push_back(sum_to({w.size(0)}, dy));
    return gradients;
  };
  std::vector inputs{x, weight};
  if (bias) inputs.push_back(*bias);
  return record("linear", ends.round(product, offset), inputs, std::move(derivative));
}

Variable linear(const Variable& x, const Variable& weight, const std::optional<Variable>& bias) {
  return linear(x, weight, bias, {.round = [&](const Sum& product, const Sum& offset) {
                  return (product + offset).round(x.dtype());
                }});
}

}  // namespace goldshard
