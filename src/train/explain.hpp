#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/observer.hpp>

#include "core/meter.hpp"
#include "train/trainer.hpp"

namespace goldshard {

/// One collective, send or receive, and the tensor that it was for.
struct ExplainedCall {
  CommEvent event;
  /// A traced tensor's name, or words such as "gradient norm".
  std::string subject;
};

/// One phase of a step on one rank.
struct ExplainedPhase {
  Phase phase;
  int micro_batch;
  /// Of the computing. A pipeline's receive lies before it, and its send after.
  std::chrono::steady_clock::time_point start;
  std::optional<std::chrono::steady_clock::time_point> end = {};
  std::vector<ExplainedCall> calls = {};
  /// Whether it is the extra forward pass of the balancing loss.
  bool only_counts = false;
};

struct HeldWeight {
  std::string name;
  Slice slice;
  /// The part for which this rank keeps optimizer state, if there is any.
  std::optional<Slice> updated;
};

/// What one rank held and did.
struct ExplainedRank {
  int tp_index = 0;
  int dp_index = 0;
  int pp_index = 0;
  int cp_index = 0;
  int ep_index = 0;
  Range samples = {};
  /// Those of its queries.
  std::vector<Range> positions = {};
  std::vector<HeldWeight> weights = {};
  std::int64_t parameter_bytes = 0;
  std::int64_t optimizer_bytes = 0;
  /// What it held when that was most.
  MemoryMeter::Counts peak = {};
  std::int64_t matmul_flops = 0;
  Traffic traffic = {};
  std::vector<ExplainedPhase> phases = {};
  /// Whether an overflow cut the update short.
  bool skipped = false;
};

/// Runs the first step of `job` on threads, and watches every rank.
[[nodiscard]] std::vector<ExplainedRank> explain(const Job& job, const Layout& layout);

/// When each stage runs each of its passes, if all take one slot: null where it waits.
using Slots = std::vector<std::vector<const ExplainedPhase*>>;
[[nodiscard]] Slots pipeline_slots(const std::vector<ExplainedRank>& ranks, const Layout& layout);
/// The share of them in which a stage waits.
[[nodiscard]] double bubble(const Slots& slots);

}  // namespace goldshard
