#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "judge/op_diagnosis.hpp"
#include "judge/ops/tiles.hpp"

// The verdict on one result of a kernel, whether its formula is in the table or comes from Python.
namespace goldshard {

struct WorstElement {
  Shape index = {};
  double kernel = 0;
  double reference = 0;
};

/// One of a kernel's outputs against ours.
struct OutputVerdict {
  std::string name;
  /// Whose last place `max_ulps` counts: the coarser of the two tensors' dtypes.
  DType dtype;
  std::int64_t elements = 0;
  std::int64_t differing = 0;
  std::uint64_t max_ulps = 0;
  Mismatch mismatch = {};
  std::optional<WorstElement> worst = {};
  /// If it fails.
  std::optional<Diagnosis> diagnosis = {};
  /// What was not shown, if that is more than its resolution says.
  std::string gap = {};

  [[nodiscard]] Status status() const {
    return std::max(mismatch.status(), status_of(false, !gap.empty()));
  }
};

/// For something that is wrong whatever the tolerance. It has no elements, and no row in a table.
[[nodiscard]] OutputVerdict refuted(const std::string& name, Diagnosis why);

/// Its fields once it is stored as `dtype`, with standard deviations in place of variances, as
/// `expectation_of` takes them.
[[nodiscard]] Fields sizes_of(const Bounded& x, DType dtype);
[[nodiscard]] Expectation expectation_of(const Fields& sizes);

/// `value` as `dtype`. Kernels saturate what they store as fp8, and most libraries do not, so this
/// follows `theirs`.
[[nodiscard]] Tensor stored_like(const Tensor& theirs, const Tensor& value, DType dtype);

[[nodiscard]] OutputVerdict judge_integers(const std::string& name, const Tensor& theirs,
                                           const Tensor& ours);
/// For a result whose tests have been made already.
[[nodiscard]] OutputVerdict verdict_on(const std::string& name, const Tensor& theirs,
                                       const Tensor& ours, DType dtype, const Mismatch& found,
                                       const std::optional<Diagnosis>& diagnosis = {});
/// It may change the mismatch too.
using Diagnose = std::function<std::optional<Diagnosis>(Evidence&)>;
/// Without a `reference`, only the formula gives this result, and a NaN of it stands for anything.
[[nodiscard]] OutputVerdict judge_floats(const std::string& name, const Tensor& theirs,
                                         const std::optional<Tensor>& reference, DType dtype,
                                         const Expectation& expected, const Diagnose& diagnose);

/// These fail a verdict that has passed, unless it has our bits; unless it has the digits of
/// `least`.
void demand_bits(OutputVerdict& verdict, const Tensor& theirs, const Tensor& ours);
void demand_dtype(OutputVerdict& verdict, DType theirs, DType least);

}  // namespace goldshard
