#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/comm/observer.hpp>

#include "core/meter.hpp"
#include "train/holdings.hpp"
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
  std::chrono::steady_clock::time_point start = {};
  std::optional<std::chrono::steady_clock::time_point> end = {};
  std::vector<ExplainedCall> calls = {};
  /// Whether it is the extra forward pass of the balancing loss.
  bool only_counts = false;
};

/// What a count assumes, where a run would depend on its data.
enum class Basis {
  exact,
  /// Every expert gets as many tokens.
  even_routing,
  /// ZeRO-2 and 3 send each micro-batch's gradients. A run sends them whenever they grow large.
  each_micro_batch,
};

/// A rank's calls of one kind in a step.
struct Sends {
  Phase phase;
  std::string_view call;
  Ring ring;
  Basis basis;
  std::int64_t calls = 0;
  std::int64_t bytes = 0;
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
  /// Only `count` gives these two.
  std::int64_t forward_flops = 0;
  std::vector<Sends> sends = {};
};

/// With only its place in the layout, for rows of this length.
[[nodiscard]] ExplainedRank placed_rank(const Layout& layout, int rank, std::int64_t length);

/// The most micro-batches that a stage has begun and not finished.
[[nodiscard]] int in_flight(const Layout& layout, int stage);
/// A stage's phases in the order of `run_pipeline`, without times or calls.
[[nodiscard]] std::vector<ExplainedPhase> phases_of(const Recipe& recipe, const Layout& layout,
                                                    int stage);

/// Runs the first step of `job` on threads, and watches every rank.
[[nodiscard]] std::vector<ExplainedRank> explain(const Job& job, const Layout& layout);

/// When each stage runs each of its passes, if it starts them as early as it can.
struct Timetable {
  struct Slot {
    const ExplainedPhase* pass;
    double start;
    double end;
  };
  std::vector<std::vector<Slot>> stages;
  double end = 0;

  /// The share of the time in which a stage waits.
  [[nodiscard]] double bubble() const;
};

using PassTime = std::function<double(int stage, const ExplainedPhase& pass)>;
/// By default every pass takes 1.
[[nodiscard]] Timetable timetable(const std::vector<ExplainedRank>& ranks, const Layout& layout,
                                  const PassTime& time = {});

}  // namespace goldshard
