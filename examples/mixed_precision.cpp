// Training in 16 bits: why it needs f32 masters, why f16 needs a loss scale, and what a split
// costs.
#include <cstdint>
#include <iostream>
#include <string>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

void small_updates() {
  Tensor plain = ones({}, DType::bf16);
  const Parameter w("w", ones({}), {.dtype = DType::bf16});
  Optimizer optimizer({w}, Sgd{.lr = 0.001});
  for (int step = 0; step < 100; ++step) {
    plain = plain - 0.001;
    backward(w);  // The loss is w itself, so the gradient is 1.
    optimizer.step();
  }

  std::cout << "plain " << plain << ", master " << w.master() << ", copy " << w.value() << '\n';
  claim("a bf16 weight never moves", plain.item() == 1);
  claim("one with a master does", w.value().item() < 0.91);
}

// One step on a loss whose gradients are tiny.
StepReport tiny_gradients(DType dtype, double loss_scale) {
  const Linear layer("layer", 8, 8, {.dtype = dtype});
  Optimizer optimizer(layer.parameters(), AdamW{}, {.loss_scale = loss_scale});
  const Variable y = layer(constant(cast(normal({4, 8}, {.name = "x"}), dtype)));
  backward(y, full(y.shape(), 1e-8 * optimizer.loss_scale(), dtype));
  return optimizer.step();  // Divides by the scale again, in f32.
}

void loss_scaling() {
  const double wanted = tiny_gradients(DType::f32, 1).grad_norm;
  const auto is_right = [&](const StepReport& report) {
    return report.grad_norm > 0.99 * wanted && report.grad_norm < 1.01 * wanted;
  };
  claim("in f16 the gradient is lost", tiny_gradients(DType::f16, 1).grad_norm == 0);
  claim("a scale of 2^16 saves it", is_right(tiny_gradients(DType::f16, 0x1p16)));
  claim("one of 2^48 overflows, and the step is skipped",
        tiny_gradients(DType::f16, 0x1p48).skipped);
  claim("bf16 needs no scale", is_right(tiny_gradients(DType::bf16, 1)));
}

void split_in_bf16() {
  const Linear layer("layer", 256, 64, {.dtype = DType::bf16});
  const Tensor x = cast(normal({8, 256}, {.name = "x"}), DType::bf16);
  const auto by_rows = [&](const Group& group) {
    return RowParallelLinear(layer, group, {.input = RowInput::whole})(constant(x)).value();
  };
  const Tensor dense = layer(constant(x)).value();
  const Tensor rounded = run_ranks(4, by_rows, {.reduction = Reduction::rounded})[0];

  const std::int64_t differing = same_bits(rounded, dense).differing;
  claim("four ranks that round their parts change " + std::to_string(differing) + " of 512 outputs",
        differing > 0);
  claim("with one exact sum they change none", same_bits(run_ranks(4, by_rows)[0], dense));
}

int main() {
  small_updates();
  loss_scaling();
  split_in_bf16();
}
