// What 8 bits cost, how scales meet a split, and why a GPU's sum is not the exact one.
#include <iomanip>
#include <iostream>
#include <optional>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

double percent_off(const Tensor& found, const Tensor& right) {
  const Tensor error = found - right;
  return 100 * sqrt(sum(error * error) / sum(right * right)).item();
}

// What x becomes on its way through a format.
Tensor through(BlockFormat format, const Tensor& x) {
  const BlockQuantized q = block_quantize(x, format);
  return q.values * q.tensor_scale;
}

void show_costs(const Tensor& x, const Tensor& w) {
  const Tensor right = matmul(x, transpose(w));
  // One more token, with one huge feature. Its own output is not counted.
  const Tensor outlier = concatenate({full({1, 1}, 1e5), zeros({1, x.size(1) - 1})}, 1);
  const auto cost = [&](BlockFormat format, const Tensor& input) {
    const Tensor y = matmul(through(format, input), transpose(through(format, w)));
    return percent_off(slice(y, 0, {0, x.size(0)}), right);
  };
  const Tensor spiked = concatenate({x, outlier}, 0);
  using enum BlockFormat;
  std::cout << std::fixed << std::setprecision(1);
  for (const BlockFormat format : {fp8_e4m3, mxfp8, nvfp4, mxfp4}) {
    std::cout << to_string(format) << ": " << cost(format, x) << "% off, and "
              << cost(format, spiked) << "% with the outlier\n";
  }
  claim("the outlier hurts fp8, but not mxfp8",
        cost(fp8_e4m3, spiked) > 2 * cost(fp8_e4m3, x) && cost(mxfp8, spiked) == cost(mxfp8, x));
}

void split_the_scales(const Tensor& x, const Tensor& w) {
  const std::vector<Tensor> halves = split(w, 1, {128, 128});
  const auto fp8 = [](const Tensor& t) { return through(BlockFormat::fp8_e4m3, t); };
  claim("two ranks that quantize their own halves get other weights",
        !same_bits(concatenate({fp8(halves[0]), fp8(halves[1])}, 1), fp8(w)));

  const auto layer_on = [&](const Group& group) {
    const RowParallelLinear layer(Linear(Parameter("w", w)), group,
                                  {.sharding = {Split::balanced},
                                   .input = RowInput::whole,
                                   .precision = LowPrecision{LinearFormat::nvfp4}});
    return layer(constant(unsqueeze(x, 0))).value();  // One sequence: [1, T, In].
  };
  claim("three ranks that exchange their maxima have the dense bits",
        same_bits(run_ranks(3, layer_on)[0], layer_on(Group())));
}

void add_on_tensor_cores() {
  const Tensor a = cast(concatenate({full({1, 1}, 256), full({1, 31}, 0.125)}, 1), DType::f8e4m3);
  const Tensor b = transpose(a);  // The products are 65536, and 31 times 1/64.
  const double exact = Sum::matmul(a, b).round(DType::f32).item();
  const double on_gpu = mma(a, b, Hardware::h100).item();
  std::cout << std::setprecision(3) << "exact: " << exact << "\nH100:  " << on_gpu << '\n';

  claim("the tensor core lost every small product", on_gpu == 65536 && exact > on_gpu);
}

int main() {
  const Tensor x = normal({64, 256}, {.seed = 1});  // [T, In]
  const Tensor w = normal({96, 256}, {.seed = 2});  // [Out, In]
  show_costs(x, w);
  split_the_scales(x, w);
  add_on_tensor_cores();
}
