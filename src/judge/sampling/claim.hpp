#pragma once

#include "judge/output_judge.hpp"

namespace goldshard::sampling {

/// One result of a kernel, and what runs of a reference in f64 say about it.
struct Claim {
  std::string name;
  Tensor theirs;
  /// f64. A NaN there stands for anything.
  Tensor truth;
  /// The least that the result must be stored in.
  DType dtype = DType::f32;
  /// Whether no step before the last store rounds anything.
  bool is_exact = false;
  /// Of noisy runs, before that store.
  std::vector<Tensor> errors = {};

  /// How far each element moves when near ties are decided the other way, and how many those are.
  /// A kernel that selects among several candidates may move any element of such a row.
  std::optional<Tensor> jumps = {};
  double ties = 0;
  bool selects = false;

  /// The dtype of the steps of another algorithm, if the kernel may have one, and how many terms
  /// may then cancel in one element. That is none if the reference does not mix elements.
  std::optional<DType> algorithm = {};
  double cancelling = 0;
  /// Set if the tolerance is wider than the reference's own precision, to the resolution of that.
  std::optional<double> own_resolution = {};
  /// The cause that is granted unasked, if any.
  std::string granted = {};

  /// As `is_zero_to_rounding` takes them.
  std::optional<Tensor> reference = {};
  std::optional<Tensor> uncancelled = {};
};

/// One of its `errors`, from a noisy run's result in f64.
[[nodiscard]] Tensor error_of(const Claim& claim, const Tensor& noisy);

/// Without `mistakes`, no cause is sought. The outcome of each is by the claim's name.
[[nodiscard]] OutputVerdict judge(const Claim& claim,
                                  const std::optional<Mistakes>& mistakes = std::nullopt);

}  // namespace goldshard::sampling
