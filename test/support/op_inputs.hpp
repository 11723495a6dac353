#pragma once

#include "io/safetensors.hpp"
#include "judge/ops/op.hpp"
#include "support/checks.hpp"

namespace goldshard::test {

/// All but those of low precision, which need options and have their tests in test/judge.
[[nodiscard]] inline std::vector<Op> ordinary_ops() {
  std::vector<Op> ops = all_ops();
  std::erase_if(ops, [](const Op& op) {
    return op.name == "block_quantize" || op.name == "scaled_matmul" || op.name == "mma";
  });
  return ops;
}

/// Random inputs of the shapes that the table asks for, with every optional one but masks and
/// sinks.
[[nodiscard]] inline NamedTensors inputs_for(const Op& op, DType dtype) {
  const std::map<std::string, Shape> shapes{{"M, K", {5, 64}},
                                            {"K, N", {64, 12}},
                                            {"N, K", {12, 64}},
                                            {"M, N", {5, 12}},
                                            {"..., M, K", {5, 64}},
                                            {"(...), K, N", {64, 12}},
                                            {"..., M, N", {5, 12}},
                                            {"V, D", {2, 8}},
                                            {"..., D", {2, 5, 8}},
                                            {"N", {12}},
                                            {"...", {2, 5}},
                                            {"..., N", {2, 5, 12}},
                                            {"..., V", {2, 5, 12}},
                                            {"R, ...", {3, 4}},
                                            {"R, N, ...", {3, 6, 2}},
                                            {"G, K, N", {3, 64, 12}},
                                            {"N, D", {5, 16}},
                                            {"E, 2F, D", {3, 24, 16}},
                                            {"E, D, F", {3, 16, 12}},
                                            {"N, k", {5, 2}},
                                            {"B, T, H, D", {2, 3, 4, 8}},
                                            {"B, T, H, E", {2, 3, 4, 8}},
                                            {"B, S, KV, D", {2, 5, 2, 8}},
                                            {"B, S, KV, E", {2, 5, 2, 8}}};
  const QuantizedTensor packed = quantize(cast(normal({12, 64}, {}), dtype));
  NamedTensors inputs{
      {"w", packed.codes()}, {"scales", packed.scales()}, {"biases", packed.biases()}};
  if (op.name == "grouped_matmul") inputs["offsets"] = Tensor({3}, {2, 2, 5}, DType::i32);
  for (const OpInput& input : op.inputs) {
    if (!shapes.contains(input.shape)) continue;
    Tensor noise = normal(shapes.at(input.shape), {.name = input.name});
    if (op.name == "log" || op.name == "sqrt") noise = abs(noise);
    if (input.name == "ids") noise = minimum(abs(noise), 0.5);
    if (input.name == "indices") noise = minimum(abs(noise), 0.9);
    const bool stays_f32 = op.name == "cross_entropy" && input.name == upstream_name;
    inputs[input.name] = input.kind == OpInput::Kind::integer ? cast(abs(noise) * 3, DType::i64)
                         : input.name == "exp_avg_sq"         ? noise * noise
                                                      : cast(noise, stays_f32 ? DType::f32 : dtype);
  }
  return inputs;
}

}  // namespace goldshard::test
