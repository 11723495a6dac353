#pragma once

#include <iostream>

#include "cli/launcher.hpp"
#include "model/config.hpp"

namespace goldshard::cli {

/// On standard error, from one process of a launched job.
inline void print_warning(const std::string& line) {
  if (launched_rank() == 0) std::cerr << "goldshard: warning: " + line + "\n";
}

inline void print_warnings(const ModelConfig& config) {
  for (const std::string& line : config.warnings) print_warning(line);
}

}  // namespace goldshard::cli
