#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/testing/verdict.hpp>

#include "train/job.hpp"
#include "train/trace_comparison.hpp"

namespace goldshard {

/// What one rank stored, and what it did over all steps, counted where the work is done.
struct RankUsage {
  std::int64_t parameter_bytes = 0;
  std::int64_t optimizer_bytes = 0;
  std::int64_t matmul_flops = 0;
  std::int64_t sent_bytes = 0;
  std::int64_t exchanged_bytes = 0;
  /// The most that its tensors and unrounded sums held at once, without the trace.
  std::int64_t peak_bytes = 0;
};

struct CheckResult {
  Layout layout;
  TraceComparison comparison = {};
  /// Of each sharded step, before its update.
  std::vector<double> losses = {};
  RankUsage dense = {};
  std::vector<RankUsage> ranks = {};
  double dense_seconds = 0;
  double sharded_seconds = 0;
  /// Why equal bits would show nothing here, and what to do. Empty if they would.
  std::string gap = {};

  [[nodiscard]] bool identical() const { return !comparison.first; }
  [[nodiscard]] Status status() const { return status_of(!identical(), !gap.empty()); }
};

struct CheckOptions {
  std::int64_t steps = 3;
  RunOptions run = {};
  /// Called on rank 0 with the number of steps that are done.
  std::function<void(std::int64_t)> on_step = {};
};

/// Trains `job` dense and split, in lockstep, so that only one step's tensors are kept.
/// Returns nothing in a process that does not hold rank 0.
[[nodiscard]] std::optional<CheckResult> check(const Job& job, const Layout& layout,
                                               const CheckOptions& options = {});

}  // namespace goldshard
