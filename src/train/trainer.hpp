#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>

#include <goldshard/optim/optimizer.hpp>

#include "train/interpreter.hpp"
#include "train/job.hpp"

namespace goldshard {

/// The same on every rank.
struct StepResult {
  /// The mean over all valid tokens, before the update.
  double loss;
  double grad_norm;
  /// Whether a gradient overflowed, so that only the loss scale changed.
  bool skipped;

  /// An overflow that the loss scale caught does not count.
  [[nodiscard]] bool diverged() const {
    return !std::isfinite(loss) || (!skipped && !std::isfinite(grad_norm));
  }
};

/// Why none of these steps learnt from its batch, and what to do. Empty if one did.
[[nodiscard]] std::string why_nothing_was_learnt(const std::vector<StepResult>& steps);

struct StepObserver {
  /// Hears when a rank begins to compute a phase, and of which micro-batch.
  std::function<void(Phase, int)> on_phase;
  /// Hears which tensor the next collectives of a forward pass are for.
  std::function<void(const std::string&)> on_subject;
};

/// This rank's part of a master weight, under its name and a `suffix`.
[[nodiscard]] Traced master_of(const Parameter& parameter, const std::string& suffix = "");

/// One rank's side of a training run. Construction and steps are collective over `world`.
class Trainer {
 public:
  Trainer(const Job& job, const Layout& layout, const Group& world);

  /// Runs step `number`, counted from 0, and appends all its tensors to `trace` if there is one.
  StepResult step(std::int64_t number, Trace* trace = nullptr);
  /// The same up to the end of a phase. Without backward, the norm is NaN.
  StepResult step(std::int64_t number, const Tracer& trace, Phase until);

  /// This rank's master weights and its optimizer state, as <parameter>`weight_suffix`,
  /// <parameter>.exp_avg and <parameter>.exp_avg_sq.
  [[nodiscard]] Trace state(const std::string& weight_suffix = "") const;

  /// Whether all of that is finite.
  [[nodiscard]] bool has_finite_state() const;

  /// What this rank stores: its weights, in both dtypes if there are two, and its moments.
  [[nodiscard]] std::int64_t parameter_bytes() const;
  [[nodiscard]] std::int64_t optimizer_bytes() const;

  void observe(StepObserver observer) { observer_ = std::move(observer); }

  [[nodiscard]] const Parameters& parameters() const { return model_.parameters(); }
  [[nodiscard]] Optimizer& optimizer() const { return *optimizer_; }

 private:
  [[nodiscard]] Tensor forward_and_backward(std::int64_t number, const Tracer& trace,
                                            Phase until) const;

  Batches batches_;
  Recipe recipe_;
  Stage model_;
  std::unique_ptr<Optimizer> optimizer_;
  StepObserver observer_;
};

}  // namespace goldshard
