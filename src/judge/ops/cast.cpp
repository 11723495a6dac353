// `cast`, and what goes wrong at the top of a narrow float's range.

#include <cmath>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/ops/op.hpp"
#include "nn/block_steps.hpp"

namespace goldshard {
namespace {

Tensor cast_as_asked(const OpCall& call, const Tensor& x) {
  return call.settings.saturate ? saturating_cast(x, call.dtype) : cast(x, call.dtype);
}

NamedTensors run_cast(const OpCall& call, const Group& world) {
  const Tensor& x = call["x"];
  const Tensor share = cast_as_asked(call, own_share(reshape(x, {x.numel()}), 0, world));
  return {{"out", reshape(gather_tensor(share, world, 0), x.shape())}};
}

Mistakes cast_mistakes(const OpCall& call, const NamedTensors& kernel) {
  if (!kernel.contains("out") || !is_float(call.dtype) || size_of(call.dtype) > 2) return {};
  const auto in_f64 = [](const Tensor& y) { return cast(y, DType::f64); };
  const Tensor x = in_f64(call["x"]);
  const Tensor right = in_f64(cast_as_asked(call, x));
  const Tensor saturated = in_f64(saturating_cast(x, call.dtype));
  Mistakes all;
  const auto add = [&](const char* cause, const std::string& claim, const Tensor& out) {
    all.push_back({cause, claim, [=](const OpCall&) {
                     return NamedTensors{{"out", cast(out, DType::f32)}};
                   }});
  };
  if (call.settings.saturate) {
    add(cause::missing_saturation, "values beyond the range overflow", cast(x, call.dtype));
    add(cause::missing_saturation, "infinities do not saturate",
        select(is_finite(x), saturated, in_f64(cast(x, call.dtype))));
  } else {
    add(cause::early_saturation, "values beyond the range saturate, as --saturate asks", saturated);
  }
  if (is_fp8(call.dtype)) {
    const Tensor bytes = viewed_as(saturating_cast(x, call.dtype), DType::u8);
    const Tensor went_up = greater(abs(saturated), abs(x));
    add(cause::truncation, "values are cut off instead of being rounded",
        viewed_as(select(went_up, bytes - 1, bytes), call.dtype));
  }

  // Where the kernel starts to be wrong, and the most that it gives. One wrong value is no pattern.
  const Tensor theirs = in_f64(kernel.at("out"));
  const Tensor is_wrong = logical_and(is_finite(x), not_equal(theirs, saturated));
  const double from = min(reshape(select(is_wrong, abs(x), HUGE_VAL), {x.numel()}), 0).item();
  const double most =
      max(reshape(select(is_finite(theirs), abs(theirs), 0), {x.numel()}), 0).item();
  if (sum(cast(is_wrong, DType::i64)).item() > 1 && 2 * most > from) {
    add(cause::early_saturation,
        text("magnitudes from ", static_cast<float>(from), " up all become ", most),
        select(greater_equal(abs(x), from), select(less(x, 0), -most, full({}, most, DType::f64)),
               right));
  }
  return all;
}

}  // namespace

Op cast_op() {
  return {"cast",
          "From any dtype to any other",
          {{"x", "...", OpInput::Kind::any}},
          {"--out-dtype", "--saturate"},
          run_cast,
          exact,
          cast_mistakes};
}

}  // namespace goldshard
