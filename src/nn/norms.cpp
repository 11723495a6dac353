#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/broadcast.hpp"
#include "autodiff/record.hpp"
#include "nn/rms_norm.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

Tensor row_mean(const Tensor& x) {
  return unsqueeze(mean(x, -1), -1);
}

Tensor product_mean(const Tensor& a, const Tensor& b) {
  return unsqueeze(Sum::product(a, b, {-1}).round(a.dtype(), {.divisor = a.size(-1)}), -1);
}

}  // namespace

Tensor widened_row(std::string_view op, const Variable& row, const Variable& x) {
  require_same_dtype(op, x.value(), row.value());
  if (x.shape().empty() || row.shape() != Shape{x.shape().back()}) {
    refuse(op, ": ", describe(row.value()), " does not fit the last axis of ", describe(x.value()));
  }
  return widened(op, row.value());
}

Variable layer_norm(const Variable& x, const Variable& weight, const Variable& bias, double eps) {
  const Tensor w = widened_row("layer_norm", weight, x);
  const Tensor b = widened_row("layer_norm", bias, x);
  const Tensor wide = widened("layer_norm", x.value());
  const Tensor centered = wide - row_mean(wide);
  const Tensor r = 1 / sqrt(product_mean(centered, centered) + eps);
  const Tensor h = centered * r;
  const Sum y = Sum::product(h, w) + Sum(broadcast_to(b, h.shape()));

  return record(OpKind::local, "layer_norm", y.round(x.dtype()), {x, weight, bias},
                [h, r, w](const Tensor& dy) {
                  const Tensor g = widened("layer_norm", dy) * w;
                  return Gradients{Sum::product(r, (g - row_mean(g)) - h * product_mean(g, h)),
                                   sum_to(w.shape(), dy, h), sum_to(w.shape(), dy)};
                });
}

Variable rms_norm_with(const RowMean& mean_of, const Variable& x, const Variable& weight,
                       const Tensor& gain, double eps) {
  const Tensor wide = widened("rms_norm", x.value());
  const Tensor r = 1 / sqrt(mean_of(wide, wide) + eps);
  const Tensor h = wide * r;
  return record(
      OpKind::local, "rms_norm", cast(h * gain, x.dtype()), {x, weight},
      [mean_of, h, r, gain](const Tensor& dy) {
        const Tensor g = widened("rms_norm", dy) * gain;
        return Gradients{Sum::product(r, g - h * mean_of(g, h)), sum_to(gain.shape(), dy, h)};
      });
}

Variable rms_norm(const Variable& x, const Variable& weight, double eps) {
  return rms_norm_with(product_mean, x, weight, widened_row("rms_norm", weight, x), eps);
}

Variable offset_rms_norm(const Variable& x, const Variable& weight, double eps) {
  return rms_norm_with(product_mean, x, weight, 1 + widened_row("offset_rms_norm", weight, x), eps);
}

}  // namespace goldshard
