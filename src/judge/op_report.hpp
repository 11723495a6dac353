#pragma once

#include <optional>
#include <string>
#include <vector>

#include <goldshard/kernels/judge.hpp>

#include "judge/op_judge.hpp"

namespace goldshard {

struct OpOutcome {
  std::string op;
  int ranks;
  NamedTensors outputs;
  /// Tensors in the input file that the op does not take: a misspelt optional input, perhaps.
  std::vector<std::string> unused = {};
  std::optional<OpVerdict> verdict = {};
  /// What a reader should know besides the results and the verdict.
  std::vector<std::string> remarks = {};
};

[[nodiscard]] OpSettings settings_for(const std::string& name, const OpOptions& options);

/// Runs the op, and judges the kernel's results if there are any.
[[nodiscard]] OpOutcome outcome_of(const Op& op, const TensorSource& inputs,
                                   const OpSettings& settings,
                                   const std::optional<TensorSource>& kernel);
/// The same for tensors in memory, among which an unknown name is an InputError.
[[nodiscard]] OpOutcome outcome_for(const std::string& name, const NamedTensors& inputs,
                                    const OpOptions& options,
                                    const std::optional<NamedTensors>& results);

[[nodiscard]] std::string report(const OpVerdict& verdict, const std::vector<std::string>& notes);
[[nodiscard]] std::string report(const OpOutcome& outcome);
/// The public form.
[[nodiscard]] Verdict summary(const OpVerdict& verdict, std::string words);

}  // namespace goldshard
