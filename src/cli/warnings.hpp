#pragma once

#include <iostream>

#include "cli/launcher.hpp"
#include "models/config.hpp"

namespace goldshard::cli {

/// On standard error, from one process of a launched job.
inline void print_warnings(const ModelConfig& config) {
  if (launched_rank() != 0) return;
  for (const std::string& line : config.warnings) std::cerr << "goldshard: warning: " + line + "\n";
}

}  // namespace goldshard::cli
