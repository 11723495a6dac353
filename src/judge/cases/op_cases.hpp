#pragma once

#include <string>

#include <goldshard/kernels/judge.hpp>

#include "judge/cases/space.hpp"

// The suite of each op in the table.
namespace goldshard::cases {

/// One call of an op.
struct OpCase {
  NamedTensors inputs;
  OpOptions options;
  /// By the letters of the inputs' shapes.
  std::map<std::string, std::int64_t> sizes;
};

/// Throws InputError on an op or a choice that it does not know.
[[nodiscard]] Space space_of(const std::string& name, const std::string& choices);
[[nodiscard]] OpCase case_of(const std::string& name, const Space& space, const Case& own);

/// `judge`, but inconclusive if a right result overflows or a gradient underflows, since kernels
/// may then differ. Without a gradient among the `results`, none is computed.
[[nodiscard]] Verdict judge_case(const std::string& op, NamedTensors inputs,
                                 const NamedTensors& results, const OpOptions& options);

}  // namespace goldshard::cases
