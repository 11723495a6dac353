#pragma once

#include <string>
#include <vector>

#include "judge/output_judge.hpp"

namespace goldshard {

struct OpVerdict {
  std::vector<OutputVerdict> outputs;
  /// Our outputs that the kernel lacks.
  std::vector<std::string> missing;
  /// Its tensors that are neither an output nor an input.
  std::vector<std::string> unknown;
  /// The op's own, about the kernel's results.
  std::vector<std::string> remarks = {};
  /// The inputs that would show more, if zeros would pass.
  std::string advice = {};
  /// A sentence for each thing besides those that could not be shown.
  std::vector<std::string> gaps = {};

  [[nodiscard]] std::vector<Mismatch> mismatches() const;
  /// A sentence for each thing that was not shown, with what to do.
  [[nodiscard]] std::vector<std::string> all_gaps() const;
  [[nodiscard]] Status status() const;
};

/// Judges the tensors in `kernel` that have the names of `outputs`. Throws InputError if there is
/// none, if one has another shape or kind of dtype, or if one seems to be there under another name.
[[nodiscard]] OpVerdict judge(const Op& op, OpCall call, NamedTensors outputs,
                              const TensorSource& kernel);

}  // namespace goldshard
