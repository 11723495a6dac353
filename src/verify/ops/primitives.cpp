// Ops whose result is exact, and then rounded once to the dtype of `out`.

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/elementary.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"
#include "verify/ops/op.hpp"

namespace goldshard {
namespace {

NamedTensors run_matmul(const OpCall& call, const Group& world) {
  const Tensor a = own_share(call["a"], 1, world);
  const Tensor b = own_share(call["b"], 0, world);
  Sum total = Sum::matmul(a, b).partial_over(world);
  if (call.has("bias")) total += Sum(broadcast_to(call["bias"], total.shape()));
  NamedTensors outputs{{"out", total.round(call.dtype)}};
  if (!call.has(upstream_name)) return outputs;

  const Tensor& dy = call[upstream_name];
  outputs["a.grad"] = gather_tensor(Sum::matmul(dy, transpose(b)).round(a.dtype()), world, 1);
  outputs["b.grad"] = gather_tensor(Sum::matmul(transpose(a), dy).round(b.dtype()), world, 0);
  if (call.has("bias")) outputs["bias.grad"] = Sum::over(dy, {0}).round(call["bias"].dtype());
  return outputs;
}

NamedTensors run_quantized_matmul(const OpCall& call, const Group& world) {
  NamedTensors outputs = run_matmul(decoded(call), world);
  if (!call.has(upstream_name)) return outputs;
  return {{"out", outputs.at("out")}, {"x.grad", outputs.at("a.grad")}};
}

NamedTensors run_quantize(const OpCall& call, const Group& world) {
  const QuantizedTensor mine = quantize(own_share(call["w"], 0, world), call.settings.quantization);
  NamedTensors outputs{{"out", mine.codes()}, {"scales", mine.scales()}, {"biases", mine.biases()}};
  for (auto& [name, value] : outputs) value = gather_tensor(value, world, 0);
  return outputs;
}

NamedTensors run_sum(const OpCall& call, const Group& world) {
  const Sum share = Sum::over(own_share(call["x"], -1, world), {-1});
  return {{"out", share.partial_over(world).round(call.dtype)}};
}

// The ranks share out the elements.
template <Tensor (*function)(const Tensor&, DType)>
NamedTensors run_elementwise(const OpCall& call, const Group& world) {
  const Tensor& x = call["x"];
  const Tensor share = function(own_share(reshape(x, {x.numel()}), 0, world), call.dtype);
  return {{"out", reshape(gather_tensor(share, world, 0), x.shape())}};
}

template <Elementary function>
Tensor elementary(const Tensor& x, DType dtype) {
  const Tensor wide = contiguous(cast(x, DType::f32));
  const auto result = allocate<std::byte>(x.shape(), dtype);
  evaluate(function, data_of<float>(wide), result.data, dtype, x.numel());
  return result.tensor;
}

// Rounding a root twice is harmless if the first keeps 2p + 2 bits (Figueroa 1995), as f64 does.
Tensor root(const Tensor& x, DType dtype) {
  return cast(sqrt(cast(x, DType::f64)), dtype);
}

template <Tensor (*function)(const Tensor&, DType)>
Op elementwise(std::string name, std::string summary, OpInput::Kind kind = OpInput::Kind::real) {
  return {std::move(name),
          std::move(summary),
          {{"x", "...", kind}},
          {"--out-dtype"},
          run_elementwise<function>};
}

}  // namespace

OpCall decoded(OpCall call) {
  const Quantization& format = call.settings.quantization;
  const Tensor weight = dequantize({call["w"], call["scales"], call["biases"], format});
  if (weight.size(1) != call["x"].size(1)) {
    refuse("quantized_matmul: at --bits ", format.bits, ", w stands for ", weight.shape(),
           ", which does not fit x ", call["x"].shape());
  }
  call.inputs["a"] = call["x"];
  call.inputs["b"] = transpose(weight);
  return call;
}

std::vector<Op> primitive_ops() {
  constexpr auto real = OpInput::Kind::real;
  return {
      {"matmul",
       "a b + bias as one sum; ranks split K",
       {{"a", "M, K"},
        {"b", "K, N"},
        {"bias", "N", real, true},
        {upstream_name, "M, N", real, true}},
       {"--out-dtype"},
       run_matmul},
      {"sum", "Over the last axis, which ranks split", {{"x", "..., N"}}, {"--out-dtype"}, run_sum},
      elementwise<elementary<Elementary::exp>>("exp", "The exponential"),
      elementwise<elementary<Elementary::log>>("log", "The natural logarithm"),
      elementwise<elementary<Elementary::tanh>>("tanh", "The hyperbolic tangent"),
      elementwise<elementary<Elementary::erf>>("erf", "The error function"),
      elementwise<elementary<Elementary::sin>>("sin", "The sine"),
      elementwise<elementary<Elementary::cos>>("cos", "The cosine"),
      elementwise<root>("sqrt", "The square root"),
      elementwise<cast>("cast", "From any dtype to any other", OpInput::Kind::any),
      {"quantize",
       "MLX's packed codes as out, with scales and biases",
       {{"w", "N, K"}},
       {"--bits", "--group-size"},
       run_quantize},
      {"quantized_matmul",
       "x times the transpose of the decoded w; ranks split K",
       {{"x", "M, K"},
        {"w", "N, W", OpInput::Kind::integer},
        {"scales", "N, G"},
        {"biases", "N, G"},
        {upstream_name, "M, N", real, true}},
       {"--bits", "--group-size", "--out-dtype"},
       run_quantized_matmul},
  };
}

}  // namespace goldshard
