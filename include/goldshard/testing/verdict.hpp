#pragma once

// `same_bits`, `judge`, `check_gradients` and `check_backend` each return a verdict. It is true if
// the check passed, and explains itself when streamed, in doctest's `CHECK` or in GoogleTest's
// `EXPECT_TRUE`.
namespace goldshard::detail {

/// GoogleTest's `AssertionResult`, recognised without including GoogleTest.
template <class Result>
concept AssertionResult = requires(Result result) {
  result.failure_message();
};

}  // namespace goldshard::detail
