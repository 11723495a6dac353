#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "judge/patterns.hpp"
#include "ops/op.hpp"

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
  Departure departure = {};
  WorstElement worst = {};
  /// If it fails.
  std::optional<Diagnosis> diagnosis = {};
};

struct OpVerdict {
  std::vector<OutputVerdict> outputs;
  /// Our outputs that the kernel lacks.
  std::vector<std::string> missing;
  /// Its tensors that are neither an output nor an input.
  std::vector<std::string> unknown;
  /// The op's own, about the kernel's results.
  std::vector<std::string> remarks = {};

  [[nodiscard]] bool passes() const;
};

/// Judges the tensors in `kernel` that have the names of `outputs`. Throws InputError if there is
/// none, if one has another shape or kind of dtype, or if one seems to be there under another name.
[[nodiscard]] OpVerdict judge(const Op& op, OpCall call, NamedTensors outputs,
                              const TensorSource& kernel);

/// Judges one tensor by a formula's result, which has been stored. A NaN there stands for anything.
[[nodiscard]] OutputVerdict judge(const std::string& name, const Tensor& theirs,
                                  const Bounded& expected);

}  // namespace goldshard
