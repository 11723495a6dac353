#pragma once

#include <goldshard/core/shape.hpp>

#include "train/generate.hpp"
#include "train/job.hpp"

// The peak memory of a run, in bytes, over all its ranks. docs/performance.md has an example, and
// evidence/memory_test.py holds it to measurement. Doubles, so that absurd sizes cannot overflow.
namespace goldshard {

enum class Workload {
  train,
  /// Traces a dense and a split run, and keeps both models.
  check,
};

/// `batch` is the global [rows, tokens].
[[nodiscard]] double estimate_memory(Workload workload, const Job& job, const Shape& batch,
                                     const Layout& layout);

/// What `golden` is asked for.
struct GoldenWork {
  Phase until;
  bool has_earlier_steps;
  /// Whether the split run is made too, with its trace.
  bool is_split;
};
[[nodiscard]] double estimate_golden(const GoldenWork& work, const Job& job, const Shape& batch,
                                     const Layout& layout);

/// How many ranks hold each of its shards.
[[nodiscard]] int replicas_of(const graph::Weight& weight, const Layout& layout);

/// The weights, the KV cache and the longest forward pass.
[[nodiscard]] double estimate_generation(const ModelConfig& config, const Layout& layout,
                                         const GenerateOptions& options);

}  // namespace goldshard
