#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/job.hpp"
#include "verify/compare/departure.hpp"

// Tests for faults that show in a tensor itself, whatever computed it. Each returns a sentence with
// its evidence, or nothing.
namespace goldshard {

using Finding = std::optional<std::string>;

/// A tensor that failed on at least one rank.
struct Suspect {
  std::vector<Evidence> ranks;
  /// The global tensor.
  Tensor expected;
  Layout layout;
  DType dtype;

  /// The first rank that failed.
  [[nodiscard]] const Evidence& first() const;
  [[nodiscard]] Suspect failing_only() const;

  /// Error over tolerance if `candidate` were the right value. Infinite unless the candidate is
  /// much closer than the right value was.
  [[nodiscard]] double misfit(const Evidence& evidence, Tensor candidate) const;
};

/// The factor that brings `candidate` closest to the evidence.
[[nodiscard]] double best_factor(const Evidence& evidence, const Tensor& candidate);

/// A number that a tensor might be off by, and what it is.
struct Constant {
  double value;
  std::string meaning;
};

[[nodiscard]] Finding find_scaled(const Suspect& suspect, const std::vector<Constant>& constants);
[[nodiscard]] Finding find_unreduced(const Suspect& suspect);
[[nodiscard]] Finding find_local_norms(const Suspect& suspect);
[[nodiscard]] Finding find_zeroed(const Suspect& suspect);
[[nodiscard]] Finding find_permuted(const Suspect& suspect);
[[nodiscard]] Finding find_differing_replicas(const Suspect& suspect);

/// The smallest box that holds the elements where `flags` is not zero: "[0:2, 5:6]".
[[nodiscard]] std::string extent_of(const Tensor& flags, const Slice& slice);

/// The global tensor that has each rank's values added up in their places.
[[nodiscard]] Tensor added_up(const std::vector<Shard>& shards);

}  // namespace goldshard
