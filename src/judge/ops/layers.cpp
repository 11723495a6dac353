#include "judge/ops/layers.hpp"

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

bool has_gradient(const std::string& name, const Tensor& value) {
  return name != upstream_name && name != "mask" && name != "frequencies" &&
         is_float(value.dtype());
}

// Layers take one dtype, so a mix is widened, and its results narrow at the end.
DType working_dtype(const OpCall& call) {
  for (const auto& [name, value] : call.inputs) {
    if (has_gradient(name, value) && value.dtype() != call.dtype) return DType::f32;
  }
  return call.dtype;
}

}  // namespace

NamedTensors differentiate(const OpCall& call, DType out_dtype,
                           const std::function<Variable(const Variables&)>& forward) {
  Variables inputs;
  for (const auto& [name, value] : call.inputs) {
    if (has_gradient(name, value)) inputs.emplace(name, Variable(cast(value, working_dtype(call))));
  }
  const Variable out = forward(inputs);
  NamedTensors outputs{{"out", cast(out.value(), out_dtype)}};
  if (!call.has(upstream_name)) return outputs;

  const Tensor& upstream = call[upstream_name];
  if (upstream.dtype() != out_dtype) {
    refuse(upstream_name, " is ", upstream.dtype(), ", but must have the dtype of out, ",
           out_dtype);
  }
  backward(out, cast(upstream, out.dtype()));
  for (const auto& [name, input] : inputs) {
    outputs[name + ".grad"] = cast(input.grad(), call[name].dtype());
  }
  return outputs;
}

Variable own_rows(const Variable& x, const Group& world) {
  return scatter_to_region(x, world, 0, Split::balanced);
}

NamedTensors run_by_rows(const OpCall& call, const Group& world,
                         const std::function<Variable(const Variables&)>& function) {
  const Shape& shape = call["x"].shape();
  const Shape matrix =
      shape.empty() ? Shape{1, 1} : Shape{numel({shape.begin(), shape.end() - 1}), shape.back()};
  return differentiate(call, call.dtype, [&](const Variables& whole) {
    Variables mine;
    for (const auto& [name, input] : whole) {
      mine.emplace(name, name == "x" ? own_rows(reshape(input, matrix), world)
                                     : copy_to_region(input, world));
    }
    return reshape(gather_from_region(function(mine), world, 0), shape);
  });
}

}  // namespace goldshard
