#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <goldshard/tensor/views.hpp>

#include "judge/diagnosis/causes.hpp"
#include "judge/statistics/mismatch.hpp"
#include "parallel/layout.hpp"

// Tests for faults that show in a tensor itself, whatever computed it. Each returns a sentence with
// its evidence, or nothing.
namespace goldshard {

using Finding = std::optional<std::string>;

struct Diagnosis {
  std::string cause;
  /// A sentence or two, with the evidence.
  std::string explanation;
  /// Of the mistake, if the cause is one; or the factor. It tells faults of one cause apart.
  std::string claim = {};
};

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
  /// The same for the outcome of a mistake with this cause. Where that is lost digits, no two
  /// kernels lose quite the same, so it only has to explain most of the error.
  [[nodiscard]] double misfit(const Evidence& evidence, const Tensor& candidate,
                              std::string_view cause) const;
};

/// The factor that brings `candidate` closest to the evidence.
[[nodiscard]] double best_factor(const Evidence& evidence, const Tensor& candidate);

/// The epsilon for which `outcome` is closest to the evidence. The outcome must move one way with
/// it.
[[nodiscard]] double best_epsilon(const Evidence& evidence,
                                  const std::function<Tensor(double)>& outcome);

/// "It matches what you get if <claim>", and how well that fits, if that was measured.
[[nodiscard]] Diagnosis as_mistake(const std::string& cause, const std::string& claim,
                                   std::optional<double> misfit = {},
                                   std::optional<double> epsilon = {});

/// A number that a tensor might be off by, and what it is.
struct Constant {
  double value;
  std::string meaning;
};

/// Adds a constant other than 1, and its inverse.
void add_both_ways(std::vector<Constant>& constants, double value, const std::string& meaning);
/// Powers of two and small whole numbers, and their inverses.
[[nodiscard]] std::vector<Constant> plain_constants();

/// The misfit of the right values times the best factor.
[[nodiscard]] double misfit_if_scaled(const Suspect& suspect);

[[nodiscard]] Finding find_scaled(const Suspect& suspect, std::span<const Constant> constants);
[[nodiscard]] Finding find_unreduced(const Suspect& suspect);
[[nodiscard]] Finding find_local_norms(const Suspect& suspect);
[[nodiscard]] Finding find_truncated(const Suspect& suspect);
[[nodiscard]] Finding find_repeated_shards(const Suspect& suspect);
[[nodiscard]] Finding find_zeroed(const Suspect& suspect);
[[nodiscard]] Finding find_permuted(const Suspect& suspect);
[[nodiscard]] Finding find_differing_replicas(const Suspect& suspect);

/// Whether `stored` is several copies of a tensor of this shape, end to end.
[[nodiscard]] Finding find_copies(const Tensor& stored, const Shape& shape);

/// For a tensor that failed the test `finite`, and for one that no cause fits.
[[nodiscard]] Diagnosis not_finite(const Evidence& bad);
[[nodiscard]] Diagnosis unknown(const Evidence& bad);

/// The global tensor that has each rank's values added up in their places.
[[nodiscard]] Tensor added_up(const std::vector<Shard>& shards);

}  // namespace goldshard
