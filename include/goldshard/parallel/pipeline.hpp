#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/comm/group.hpp>

namespace goldshard {

/// One stage's layers on one micro-batch. The first stage gets no input, and the last returns
/// losses: a scalar, or one for each token.
using StageForward = std::function<Variable(int micro_batch, const std::optional<Variable>& input)>;

enum class Schedule {
  /// All micro-batches pass forward, and then all pass back (Huang et al. 2019).
  gpipe,
  /// After a warm-up, each stage takes turns: one forward, one backward. So stage s of p has
  /// p - s micro-batches under way at most (Narayanan et al. 2021).
  one_forward_one_backward,
};

struct PipelineOptions {
  int micro_batches = 1;
  /// The gradient of each element of the last stage's results: 1/N for a mean over N tokens,
  /// times the optimizer's `loss_scale()`.
  double loss_gradient = 1;
  /// Without it there is only the forward pass.
  bool backward = true;
  Schedule schedule = Schedule::gpipe;
  /// How many of the first stages have only frozen parameters. No gradient is computed for their
  /// results, or sent to them. Such a stage throws InputError if its result needs one.
  int frozen_stages = 0;
};

/// Passes micro-batches forward and backward through the ranks of `stages`. With one stage it is
/// gradient accumulation. A parameter's gradient is one sum over all of them.
///
/// Returns the losses of each micro-batch on the last stage, and nothing on the others.
std::vector<Tensor> run_pipeline(const Group& stages, const StageForward& forward,
                                 const PipelineOptions& options = {});

}  // namespace goldshard
