#pragma once

#include <array>
#include <set>

#include "train/job.hpp"

namespace goldshard {

inline constexpr std::array phase_names{"forward", "backward", "update"};

/// Which of a step's tensors a golden folder holds.
struct Selection {
  Phase until = Phase::update;
  /// Shell patterns. Without any, all.
  std::vector<std::string> only = {};

  [[nodiscard]] bool is_all() const { return until == Phase::update && only.empty(); }

  /// The tensors that the step makes before it stops, in execution order.
  [[nodiscard]] std::vector<std::string> made(const ModelConfig& config,
                                              const Recipe& recipe) const;
  /// Those of them that match, the nearest ones that each is computed from, and the tokens and
  /// masks. A weight has to match. Throws InputError if a pattern matches nothing.
  [[nodiscard]] std::set<std::string> kept(const ModelConfig& config, const Recipe& recipe) const;
};

}  // namespace goldshard
