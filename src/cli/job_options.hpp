#pragma once

#include <cstdint>
#include <string>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/core/threads.hpp>

#include "cli/memory_option.hpp"
#include "core/flags.hpp"
#include "io/overlap.hpp"
#include "train/job.hpp"
#include "train/memory_estimate.hpp"

namespace goldshard::cli {

/// The options that check, train, generate and golden share.
struct JobOptions {
  std::string model = "tiny-llama";
  std::optional<std::int64_t> layers;
  BatchOptions batches;
  Recipe recipe;
  Layout layout;
  std::int64_t steps = 3;
  std::string backend = "threads";
  /// Ranks wait while rank 0 runs a dense step or writes files, which is long for a large model.
  int timeout_seconds = 7200;
  /// For all ranks of this process together: make it a `ScopedOpThreads` around the run.
  int threads = op_threads();
  MemoryOption memory;
  bool json = false;

  void declare(Flags& flags);
  // Its two halves: the model, layout and backend; the batches and the optimizer.
  void declare_for_inference(Flags& flags);
  void declare_for_training(Flags& flags);

  [[nodiscard]] std::vector<NamedPath> inputs() const;
  [[nodiscard]] ModelSource model_source() const {
    return open_model(model, recipe.seed, layers, batches.harsh);
  }
  /// Opens the model and the batches, and checks that they fit each other and the layout. The
  /// model's config may complete the `recipe`.
  [[nodiscard]] Job open(const Flags& flags);
  /// The same for a checkpoint's `source`, whose recipe is settled.
  [[nodiscard]] Job open(const Flags& flags, const ModelSource& source) const;
  [[nodiscard]] RunOptions run_options() const;

  /// Throws an InputError with the estimate if `job` cannot fit in memory when it is split so.
  void require_memory(Workload workload, const Job& job, const Layout& split) const;
  /// The same for an estimate over all ranks.
  void require_memory(double bytes, const Layout& split, double disk = 0) const;
  /// [rows, tokens], without drawing a batch, which may itself be too large.
  [[nodiscard]] Shape batch_shape(const Job& job) const;
};

void print_warnings(const ModelConfig& config);

/// Whether any flag of the layout, other than --reduction, was given.
[[nodiscard]] bool gives_layout(const Flags& flags);

}  // namespace goldshard::cli
