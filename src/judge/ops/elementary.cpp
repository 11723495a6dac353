// Functions of one element, correctly rounded to the dtype of `out`.

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/elementary.hpp"
#include "judge/ops/op.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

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

template <Tensor (*function)(const Tensor&, DType), Bounded (*formula)(const Bounded&)>
Op elementwise(std::string name, std::string summary) {
  return {std::move(name),
          std::move(summary),
          {{"x", "..."}},
          {"--out-dtype"},
          run_elementwise<function>,
          [](const OpCall& call) {
            return Results{{"out", formula(Bounded(call["x"]))}};
          }};
}

}  // namespace

std::vector<Op> elementary_ops() {
  return {
      elementwise<elementary<Elementary::exp>, bounds::exp>("exp", "The exponential"),
      elementwise<elementary<Elementary::log>, bounds::log>("log", "The natural logarithm"),
      elementwise<elementary<Elementary::tanh>, bounds::tanh>("tanh", "The hyperbolic tangent"),
      elementwise<elementary<Elementary::erf>, bounds::erf>("erf", "The error function"),
      elementwise<elementary<Elementary::sin>, bounds::sin>("sin", "The sine"),
      elementwise<elementary<Elementary::cos>, bounds::cos>("cos", "The cosine"),
      elementwise<root, bounds::sqrt>("sqrt", "The square root"),
      cast_op(),
  };
}

}  // namespace goldshard
