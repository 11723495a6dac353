#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include <goldshard/parallel/experts.hpp>
#include <goldshard/parallel/linear_format.hpp>

#include "train/batches.hpp"
#include "train/stage.hpp"
#include "train/trace.hpp"

namespace goldshard {

/// The keys and values [B, T, heads, D] of earlier positions, for the heads that one rank owns.
using KvCache = std::map<std::string, Tensor>;

/// One forward pass over one rank's micro-batch.
struct Pass {
  /// The rows of `samples`, in a global batch of so many.
  ModelInput input;
  std::int64_t global_batch;
  Range samples;

  double dropout = 0;
  std::uint64_t seed = 0;
  std::int64_t step = 0;

  /// Empty if nothing is to be recorded.
  Tracer trace = {};
  /// Recorded gradients are divided by this.
  double loss_scale = 1;
  /// Hears which tensor the next collectives are for, or "" once forward is over.
  std::function<void(const std::string&)> on_subject = {};

  /// For the balancing loss: where to add the routings, or the gradient that came of that.
  BalancingLoss* tally = nullptr;
  std::optional<Tensor> balancing_gradient = {};

  /// Set when decoding: the input then goes on from the tokens that the cache has seen.
  KvCache* cache = nullptr;
  /// Of the blocks' linear layers.
  std::optional<LinearFormat> linear_format = {};
  ScaleRule scale_rule = ScaleRule::ocp;
};

/// Runs a stage's calls with the library's layers. The first stage starts from the tokens, and the
/// others from `input`. The last returns its share of the logits, and the others the next one's
/// input.
[[nodiscard]] Variable forward(const Stage& stage, const Pass& pass,
                               std::optional<Variable> input = {});

}  // namespace goldshard
