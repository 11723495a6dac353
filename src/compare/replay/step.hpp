#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compare/replay/graph.hpp"
#include "judge/statistics/grants.hpp"
#include "train/batches.hpp"

namespace goldshard::replay {

/// What attention gives for a query that padding leaves no key. Under a mask that is added to the
/// scores, as in transformers' eager attention, it is the average of the whole row. If that mask is
/// f16, it is too small to absorb the scores, and only rounds them to multiples of 32.
enum class Keyless { zeros, average, coarse };

/// What a step's graph is made from. The graph refers to it.
struct Setting {
  ModelConfig config;
  Recipe recipe;
  Layout layout = {};
  std::int64_t optimizer_step = 1;
  ModelInput batch = {};
  /// The most ranks that may have split a sum over features, and over tokens with micro-batches.
  std::int64_t feature_parts = 1;
  std::int64_t token_parts = 1;
  /// A tensor of the golden folder; and an Adam moment from before the step.
  std::function<Tensor(const std::string& name)> golden = {};
  std::function<Tensor(const std::string& name)> earlier_moment = {};
  std::function<bool(const std::string& name)> is_dumped = [](const std::string&) { return false; };
  /// Which part of a tensor a rank holds.
  std::function<Slice(const std::string& name, int rank)> locate = {};
  Keyless keyless = Keyless::zeros;
  /// What the dump has of a tensor, and `rest` elsewhere.
  std::function<Tensor(const std::string& name, const Tensor& rest)> dumped = {};
  Allowed allowed = {};

  /// Counted from 0, as dropout counts it.
  std::int64_t step = 0;

  /// The share that `allowed` lets a product's operands lose. TF32 may be cut off, and not rounded.
  [[nodiscard]] double cut() const {
    if (allowed.contains(cause::narrow_operands)) return bounds::storing(DType::bf16).unit;
    return allowed.contains(cause::tf32) ? 0x1p-10 : 0;
  }
};

/// Forward, loss, backward, gradient norm and update. Computes nothing yet.
[[nodiscard]] StepGraph step_graph(const Setting& setting);

/// The names of all tensors of a step.
[[nodiscard]] std::vector<std::string> execution_order(const ModelConfig& config,
                                                       const Recipe& recipe);

}  // namespace goldshard::replay
