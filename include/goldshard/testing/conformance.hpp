#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/testing/verdict.hpp>

namespace goldshard {

struct ConformanceCheck {
  std::string name;
  /// What went wrong; empty if the check passed.
  std::string problem;
};

/// How far one of the vendor's own reductions of normal random values is from the exact result.
struct VendorDeviation {
  std::string collective;
  ReduceOp op = ReduceOp::sum;
  DType dtype = DType::f32;
  std::int64_t elements = 0;
  std::int64_t differing = 0;
  std::uint64_t max_ulps = 0;
};

/// What `check_backend` found.
struct ConformanceReport {
  std::vector<ConformanceCheck> checks;
  /// Empty if the backend has no reductions of its own. A deviation is no failure.
  std::vector<VendorDeviation> vendor;
  /// Whether rank 0 lives in this process.
  bool is_main = false;
  int ranks = 0;

  /// Inconclusive with one rank, which sends no message.
  [[nodiscard]] Status status() const;
  explicit operator bool() const { return status() == Status::pass; }
  template <detail::AssertionResult Result>
  operator Result() const {  // NOLINT(google-explicit-constructor)
    return Result(static_cast<bool>(*this)) << *this;
  }
};

/// Holds the backend of `options` to its contract, on `ranks` ranks: bytes, collectives, exact
/// sums, subgroups and the reporting of failures, each in a world of its own. Where ranks are
/// processes, all of them call this. Throws if the backend cannot make such a world at all.
[[nodiscard]] ConformanceReport check_backend(int ranks, const RunOptions& options);

/// One line for each check and each deviation.
[[nodiscard]] std::string to_string(const ConformanceReport& report);
std::ostream& operator<<(std::ostream& out, const ConformanceReport& report);

}  // namespace goldshard
