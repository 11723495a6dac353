// Sums of many terms, each exact and then rounded once, and the quantized forms.

#include <goldshard/comm/collectives.hpp>
#include <goldshard/nn/quantize.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "ops/op.hpp"

namespace goldshard {
namespace {

// Each rank sums its range of `size` terms, and the rounded parts are added.
template <class Part>
Bounded split_sum(const OpCall& call, std::int64_t size, Part part) {
  if (call.ranks == 1) return part(Range{0, size});
  const std::vector<std::int64_t> sizes = balanced_sizes(size, call.ranks);
  std::vector<Bounded> parts;
  parts.reserve(call.ranks);
  for (int rank = 0; rank < call.ranks; ++rank) {
    parts.push_back(stored(part(range_of(sizes, rank)), call.dtype));
  }
  return add_stored(parts, call.dtype);
}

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

Results product(const OpCall& call, const Bounded& a, const Bounded& b) {
  Bounded out = split_sum(call, a.value.size(1), [&](Range k) {
    return matmul(a.viewed([=](const Tensor& t) { return slice(t, 1, k); }),
                  b.viewed([=](const Tensor& t) { return slice(t, 0, k); }));
  });
  // --ranks also stands for a GEMM's own split, whose cuts nobody knows.
  const auto cut = [&](Bounded result, const Bounded& x, const Bounded& y, DType dtype) {
    if (call.ranks > 1)
      result.error = result.error + bounds::split_error(result.value, x.value, y.value, dtype);
    return result;
  };
  out = cut(out, a, b, call.dtype);
  if (call.has("bias")) out = stored(out, call.dtype) + Bounded(call["bias"]);
  if (!call.has(upstream_name)) return {{"out", out}};
  const Bounded dy(call[upstream_name]);
  const auto gradient = [&](const Bounded& x, const Bounded& y) {
    return cut(matmul(x, y), x, y, call[upstream_name].dtype());
  };
  return {{"out", out},
          {"a.grad", gradient(dy, transpose(b))},
          {"b.grad", gradient(transpose(a), dy)},
          {"bias.grad", sum(dy, 0)}};
}

NamedTensors run_sum(const OpCall& call, const Group& world) {
  const Sum share = Sum::over(own_share(call["x"], -1, world), {-1});
  return {{"out", share.partial_over(world).round(call.dtype)}};
}

Results sum_formula(const OpCall& call) {
  const Tensor& x = call["x"];
  return {{"out", split_sum(call, x.size(-1),
                            [&](Range n) { return sum(Bounded(slice(x, -1, n)), -1); })}};
}

NamedTensors run_quantize(const OpCall& call, const Group& world) {
  const QuantizedTensor mine = quantize(own_share(call["w"], 0, world), call.settings.quantization);
  NamedTensors outputs{{"out", mine.codes()}, {"scales", mine.scales()}, {"biases", mine.biases()}};
  for (auto& [name, value] : outputs) value = gather_tensor(value, world, 0);
  return outputs;
}

// A call of quantized_matmul as one of matmul.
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

NamedTensors run_quantized_matmul(const OpCall& call, const Group& world) {
  NamedTensors outputs = run_matmul(decoded(call), world);
  if (!call.has(upstream_name)) return outputs;
  return {{"out", outputs.at("out")}, {"x.grad", outputs.at("a.grad")}};
}

// Kernels may decode in the weight's dtype, or apply scale and bias after summing a group's codes.
// Either way the errors are relative to those two terms, which may cancel in the weight.
Results quantized_matmul_formula(const OpCall& call) {
  const Tensor weight = cast(decoded(call)["b"], DType::f64);
  const Tensor groups =
      arange(weight.size(0)) / static_cast<double>(call.settings.quantization.group_size);
  const Tensor biases = cast(take(transpose(call["biases"]), 0, groups), DType::f64);
  const DType dtype = call["scales"].dtype();
  Results results = product(
      call, Bounded(call["x"]),
      stored(stored(stored(Bounded(weight - biases), dtype) + Bounded(biases), dtype), dtype));
  if (results.contains("a.grad")) results.emplace("x.grad", results.at("a.grad"));
  return results;
}

}  // namespace

std::vector<Op> product_ops() {
  return {
      {"matmul",
       "a b + bias as one sum; ranks split K",
       {{"a", "M, K"},
        {"b", "K, N"},
        optional_input("bias", "N"),
        optional_input(upstream_name, "M, N")},
       {"--out-dtype"},
       run_matmul,
       [](const OpCall& call) { return product(call, Bounded(call["a"]), Bounded(call["b"])); },
       80},
      {"sum",
       "Over the last axis, which ranks split",
       {{"x", "..., N"}},
       {"--out-dtype"},
       run_sum,
       sum_formula,
       36},
      {"quantize",
       "MLX's packed codes as out, with scales and biases",
       {{"w", "N, K"}},
       {"--bits", "--group-size"},
       run_quantize,
       exact,
       6},
      {"quantized_matmul",
       "x times the transpose of the decoded w; ranks split K",
       {{"x", "M, K"},
        {"w", "N, W", OpInput::Kind::integer},
        {"scales", "N, G"},
        {"biases", "N, G"},
        optional_input(upstream_name, "M, N")},
       {"--bits", "--group-size", "--out-dtype"},
       run_quantized_matmul,
       quantized_matmul_formula},
  };
}

}  // namespace goldshard
