#pragma once

#include <functional>
#include <optional>
#include <string>

#include <goldshard/kernels/suite.hpp>

#include "judge/cases/space.hpp"

namespace goldshard::cases {

/// Runs the kernel on a case, and judges it. It gives nothing if the kernel declines the case.
using Trial = std::function<std::optional<Verdict>(const Case&)>;

/// An element's tolerance is five or six σ, so no run of luck reaches this many times that.
inline constexpr double gross_ratio = 4;

/// Of a verdict that failed: the largest error over its tolerance, or infinity if none was
/// measured.
[[nodiscard]] double worst_ratio(const Verdict& verdict);

/// How many cases an op's suite has.
[[nodiscard]] std::int64_t suite_length(const Space& space);

/// Tries a suite's cases, or cases for that many `seconds`, until one fails. It then shrinks that
/// one. With `seconds`, the space's cost is replaced by a forecast of each case's time.
[[nodiscard]] SuiteVerdict search(Space space, const Trial& trial,
                                  std::optional<double> seconds = {});

/// Sets the status and starts the report of a suite in which nothing failed. It passes only if a
/// quarter of its cases did, and at least `least`.
void conclude(SuiteVerdict& verdict, std::int64_t least = 1);

}  // namespace goldshard::cases
