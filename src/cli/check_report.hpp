#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/check.hpp"

namespace goldshard::cli {

/// Several layouts, and for contrast one with ordinary reductions, which is no part of the verdict.
struct Sweep {
  std::vector<CheckResult> layouts;
  std::optional<CheckResult> contrast;

  /// The first of the layouts with the worst status.
  [[nodiscard]] const CheckResult& worst() const;
  [[nodiscard]] Status status() const { return worst().status(); }
};

[[nodiscard]] std::string report(const CheckResult& result);
[[nodiscard]] std::string report(const Sweep& sweep);

void print_json(const CheckResult& result);
void print_json(const Sweep& sweep);

}  // namespace goldshard::cli
