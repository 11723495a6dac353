#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include <goldshard/comm/run_ranks.hpp>

#include "train/checkpoint.hpp"
#include "train/digest.hpp"

namespace goldshard {

struct TrainedStep {
  StepResult result;
  double seconds;
};

struct Training {
  /// How many steps a checkpoint had done before.
  std::int64_t first_step = 0;
  std::vector<TrainedStep> steps = {};
  /// Of the final weights and optimizer state.
  Digest digest = {};
  double loss_scale = 1;
  /// Whether the run ended in a state from which it cannot learn.
  bool diverged = false;
  /// Where that state was saved, if anywhere.
  std::filesystem::path saved = {};

  [[nodiscard]] std::int64_t steps_done() const { return first_step + std::ssize(steps); }
};

struct TrainOptions {
  /// Counted from the very first, whatever is resumed.
  std::int64_t steps = 3;
  /// The job's model must be this checkpoint's.
  std::optional<Checkpoint> resume = {};

  /// Where to save at the end, unless it is empty.
  std::filesystem::path save = {};
  /// And after each step whose count is a multiple of this, unless it is 0.
  std::int64_t save_every = 0;
  /// Whether to replace another run's checkpoint.
  bool overwrite = false;
  RunSettings settings = {};

  RunOptions run = {};
  /// Every rank asks before each step. If any hears true, all stop there.
  std::function<bool()> should_stop = {};
  /// Called on rank 0 after each step, and before each save.
  std::function<void(const Training&)> on_step = {};
  std::function<void()> on_save = {};
};

/// Returns nothing in a process that does not hold rank 0.
[[nodiscard]] std::optional<Training> train(const Job& job, const Layout& layout,
                                            const TrainOptions& options = {});

}  // namespace goldshard
