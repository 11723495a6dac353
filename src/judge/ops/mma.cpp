// `mma`, and the search for the tensor cores that explain a product.

#include <algorithm>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "judge/ops/op.hpp"
#include "judge/statistics/mismatch.hpp"
#include "nn/tensor_core.hpp"

namespace goldshard {
namespace {

Hardware hardware_of(const OpCall& call) {
  if (!call.settings.hardware) refuse("mma needs --hardware v100, a100, ada, h100 or b200");
  return *call.settings.hardware;
}

NamedTensors run_mma(const OpCall& call, const Group& world) {
  MmaOptions options{.dtype = call.dtype};
  if (call.has("c")) options.c = own_share(call["c"], -2, world);
  const Tensor rows = mma(own_share(call["a"], -2, world), call["b"], hardware_of(call), options);
  return {{"out", gather_tensor(rows, world, -2)}};
}

bool takes(const TensorCore& core, DType operands) {
  return std::count(core.operands.begin(), core.operands.end(), operands) > 0;
}

std::string names_of(const std::vector<Hardware>& gpus) {
  std::string names;
  for (const Hardware gpu : gpus) names += text(names.empty() ? "" : " or ", to_string(gpu));
  return names;
}

Mistakes mma_mistakes(const OpCall& call, const NamedTensors&) {
  Mistakes all;
  for (const TensorCore& core : tensor_cores()) {
    if (!takes(core, call["a"].dtype()) || core.result != call.dtype) continue;
    OpCall other = call;
    other.settings.hardware = core.gpus[0];
    all.push_back(
        {cause::other_hardware, text("the tensor cores are those of ", names_of(core.gpus)),
         [=](const OpCall&) {
           return NamedTensors{{"out", cast(run_mma(other, Group()).at("out"), DType::f32)}};
         }});
  }
  return all;
}

std::vector<std::string> mma_caveats(const OpCall& call, const NamedTensors&, const NamedTensors&) {
  const TensorCore& core = tensor_core(hardware_of(call), call["a"].dtype(), call.dtype);
  if (core.caveat == nullptr) return {};
  return {text("The model of these tensor cores is ", core.caveat, ".")};
}

// In growing parts, since a wrong model shows at once. A bias is added in f32, after the sum.
bool explains(const TensorCore& core, const OpCall& call, const Tensor& out) {
  for (std::int64_t first = 0; first < out.size(-2); first = 8 * first + 1) {
    const Range rows{first, std::min(8 * first + 1, out.size(-2))};
    Tensor sums = mma(slice(call["a"], -2, rows), call["b"], core.gpus[0], {.dtype = core.result});
    if (call.has("bias")) sums = cast(sums, DType::f32) + cast(call["bias"], DType::f32);
    if (bitwise_mismatch(slice(out, -2, rows), cast(sums, out.dtype())).fails()) return false;
  }
  return true;
}

}  // namespace

std::vector<std::string> name_tensor_cores(const OpCall& call, const NamedTensors& ours,
                                           const NamedTensors& kernel) {
  const DType operands = call["a"].dtype();
  if (!kernel.contains("out") || call["b"].dtype() != operands) return {};
  const Tensor& out = kernel.at("out");
  // The exact result is no evidence of any.
  if (!bitwise_mismatch(out, cast(ours.at("out"), out.dtype())).fails()) return {};
  std::vector<std::string> found;
  for (const TensorCore& core : tensor_cores()) {
    if (!takes(core, operands) || !explains(core, call, out)) continue;
    found.push_back(text("Every bit of out is what the tensor cores of ", names_of(core.gpus),
                         " give when they add in ", core.result, ", going along K in order."));
  }
  return found;
}

Op mma_op() {
  return {.name = "mma",
          .summary = "a b + c with the bits of a GPU's tensor cores",
          .inputs = {{"a", "..., M, K", OpInput::Kind::any},
                     {"b", "(...), K, N", OpInput::Kind::any},
                     optional_input("c", "..., M, N")},
          .options = {"--hardware", "--out-dtype"},
          .run = run_mma,
          .formula = exact,
          .mistakes = mma_mistakes,
          .dtype = DType::f32,
          .demands_bits = true,
          .remarks = mma_caveats};
}

}  // namespace goldshard
