#pragma once

#include <optional>
#include <string>
#include <vector>

#include "verify/op_judge.hpp"

namespace goldshard::cli {

struct OpOutcome {
  std::string op;
  int ranks;
  NamedTensors outputs;
  /// Tensors in the input file that the op does not take: a misspelt optional input, perhaps.
  std::vector<std::string> unused = {};
  std::string advice;
  /// The optional inputs that the file lacks.
  std::vector<std::string> absent = {};
  std::optional<OpVerdict> verdict = {};
};

[[nodiscard]] std::string report(const OpOutcome& outcome);
void print_json(const OpOutcome& outcome);

}  // namespace goldshard::cli
