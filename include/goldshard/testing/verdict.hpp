#pragma once

#include <string>

// `same_bits`, `judge`, `check_gradients` and `check_backend` each return a verdict. It is true if
// the check passed, and explains itself when streamed, in doctest's `CHECK` or in GoogleTest's
// `EXPECT_TRUE`.
namespace goldshard {

/// How a judge ends. `inconclusive`: nothing was found wrong, but something was not shown. The
/// status of several things together is the largest of theirs.
enum class Status { pass, inconclusive, fail };

/// A fault outweighs whatever else was not shown.
[[nodiscard]] constexpr Status status_of(bool has_fault, bool has_gap) {
  return has_fault ? Status::fail : has_gap ? Status::inconclusive : Status::pass;
}

/// "pass", "inconclusive" or "fail", as JSON and Python have it.
[[nodiscard]] inline std::string to_string(Status status) {
  return status == Status::pass ? "pass" : status == Status::fail ? "fail" : "inconclusive";
}

namespace detail {

/// GoogleTest's `AssertionResult`, recognised without including GoogleTest.
template <class Result>
concept AssertionResult = requires(Result result) {
  result.failure_message();
};

}  // namespace detail
}  // namespace goldshard
