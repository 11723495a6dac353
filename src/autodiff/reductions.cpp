#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/broadcast.hpp"
#include "autodiff/linear.hpp"
#include "autodiff/node.hpp"
#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// [..., C] as [N, C].
Tensor as_rows(const Tensor& x) {
  return reshape(x, {numel(without_axis(x.shape(), -1)), x.size(-1)});
}

// Records `y` as taken from `x` along `axis`, where `sign` times x has its first maximum.
Variable extreme_of(const char* name, const Variable& x, int axis, const Tensor& y, double sign) {
  return record(OpKind::local, name, y, {x}, [=, input = x.value()](const Tensor& dy) {
    if (input.numel() == 0) return Gradients{Sum::zero(input.shape())};
    const std::int64_t size = input.size(axis);
    const Tensor places = reshape(arange(size), with_size(Shape(input.ndim(), 1), axis, size));
    const Tensor is_chosen = equal(places, unsqueeze(argmax(input * sign, axis), axis));
    return Gradients{Sum(select(is_chosen, unsqueeze(dy, axis), 0))};
  });
}

}  // namespace

Variable max(const Variable& x, int axis) {
  return extreme_of("max", x, axis, max(x.value(), axis), 1);
}

Variable min(const Variable& x, int axis) {
  return extreme_of("min", x, axis, min(x.value(), axis), -1);
}

Variable sum(const Variable& x, int axis) {
  return record(OpKind::local, "sum", sum(x.value(), axis), {x},
                [axis, shape = x.shape()](const Tensor& dy) {
                  return Gradients{Sum(broadcast_to(unsqueeze(dy, axis), shape))};
                });
}

Variable mean(const Variable& x, int axis) {
  return record(OpKind::local, "mean", mean(x.value(), axis), {x},
                [axis, x = x.value()](const Tensor& dy) {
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
  return record(OpKind::local, "matmul", matmul(a.value(), b.value()), {a, b},
                [a = a.value(), b = b.value()](const Tensor& dy) {
                  const bool b_is_shared = b.ndim() == 2;
                  return Gradients{Sum::matmul(dy, transpose(b)),
                                   b_is_shared ? Sum::matmul(transpose(as_rows(a)), as_rows(dy))
                                               : Sum::matmul(transpose(a), dy)};
                });
}

LinearTerms::LinearTerms(const Variable& x, const Variable& weight,
                         const std::optional<Variable>& bias, bool is_transposed)
    : x_(x.value()),
      w_(saved(weight)),
      is_transposed_(is_transposed),
      trains_weight_(Node::of(weight)->needs_gradient) {
  const Tensor w = this->weight();
  if (bias) b_ = bias->value();
  require_same_dtype("linear", x_, w);
  if (b_) require_same_dtype("linear", w, *b_);
  if (w.ndim() != 2 || x_.ndim() == 0 || x_.size(-1) != w.size(1)) {
    refuse("linear: the input ", describe(x_), " does not fit the weight ", describe(w),
           ", which is [out, in]");
  }
  if (b_ && b_->shape() != Shape{w.size(0)})
    refuse("linear: the bias ", describe(*b_), " does not fit the weight ", describe(w));
  shape_ = with_size(x_.shape(), -1, w.size(0));
}

Tensor LinearTerms::weight() const {
  return is_transposed_ ? transpose(w_()) : w_();
}

// `quantize` may be collective, so its calls are statements, whose order is certain.
Sum LinearTerms::product() const {
  const Tensor x = quantize(x_, LinearOperand::input, -1);
  return Sum::matmul(x, transpose(quantize(weight(), LinearOperand::weight, -1)));
}

Sum LinearTerms::bias() const {
  return b_ ? Sum(broadcast_to(*b_, shape_)) : Sum::zero(shape_);
}

Gradients LinearTerms::gradients(const Tensor& dy) const {
  const Tensor w = quantize(weight(), LinearOperand::weight, -2);
  const Sum dx = Sum::matmul(quantize(dy, LinearOperand::gradient, -1), w);
  Sum dw = Sum::zero(w.shape());
  if (trains_weight_) {  // Terms cost nothing until they are rounded, but quantizing does.
    const Tensor x = as_rows(quantize(x_, LinearOperand::input, -2));
    dw = Sum::matmul(transpose(as_rows(quantize(dy, LinearOperand::gradient, -2))), x);
  }
  Gradients gradients{dx, is_transposed_ ? dw.transpose() : dw};
  if (b_) gradients.push_back(sum_to(b_->shape(), dy));
  return gradients;
}

Variable linear(const LinearTerms& terms, const std::vector<Variable>& inputs) {
  return record(OpKind::local, "linear", (terms.product() + terms.bias()).round(inputs[0].dtype()),
                inputs, [terms](const Tensor& dy) { return terms.gradients(dy); });
}

Variable linear(const Variable& x, const Variable& weight, const std::optional<Variable>& bias) {
  return linear(LinearTerms(x, weight, bias), linear_inputs(x, weight, bias));
}

}  // namespace goldshard
