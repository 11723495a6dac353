#pragma once

#include <set>

#include "train/job.hpp"

namespace goldshard {

/// Which of a step's tensors a golden folder holds.
struct Selection {
  Phase until = Phase::update;
  /// Shell patterns. Without any, all.
  std::vector<std::string> only = {};
};

/// What a selection comes to for one job.
struct SelectedNames {
  /// The tensors that the step makes before it stops, in execution order.
  std::vector<std::string> made;
  /// Those of them that the folder holds.
  std::set<std::string> kept;
};

}  // namespace goldshard
