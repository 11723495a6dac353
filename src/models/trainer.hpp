#pragma once

#include <cstdint>
#include <memory>

#include <goldshard/optim/optimizer.hpp>

#include "models/job.hpp"
#include "models/transformer.hpp"

namespace goldshard {

/// The same on every rank.
struct StepResult {
  /// The mean over all valid tokens, before the update.
  double loss;
  double grad_norm;
  /// Whether a gradient overflowed, so that only the loss scale changed.
  bool skipped;
};

/// One rank's side of a training run. Construction and steps are collective over `world`.
class Trainer {
 public:
  Trainer(const Job& job, const Layout& layout, const Group& world);

  /// Runs step `number`, counted from 0, and appends all its tensors to `trace` if there is one.
  StepResult step(std::int64_t number, Trace* trace = nullptr);

  /// This rank's master weights and its optimizer state, as <parameter>`weight_suffix`,
  /// <parameter>.exp_avg and <parameter>.exp_avg_sq.
  [[nodiscard]] Trace state(const std::string& weight_suffix = "") const;

  [[nodiscard]] const Parameters& parameters() const { return model_.parameters(); }
  [[nodiscard]] Optimizer& optimizer() const { return *optimizer_; }

 private:
  [[nodiscard]] Tensor forward_and_backward(std::int64_t number, Trace* trace) const;

  Batches batches_;
  Recipe recipe_;
  Layout layout_;
  ParallelGroups groups_;
  Transformer model_;
  std::unique_ptr<Optimizer> optimizer_;
};

}  // namespace goldshard
