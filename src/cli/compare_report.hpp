#pragma once

#include <string>
#include <vector>

#include "compare/compare.hpp"

namespace goldshard::cli {

/// About one or more failures that have the same cause.
struct Paragraph {
  /// The first of them, which the sentences describe.
  const FailedTensor* failure;
  /// A heading, and then sentences.
  std::vector<std::string> lines;
};

/// The sentences that the terminal and the page share.
struct CompareSummary {
  std::string run;
  std::string verdict;
  std::vector<Paragraph> findings;
  /// What was not compared, and what weakens the verdict.
  std::vector<std::string> caveats;
};

[[nodiscard]] CompareSummary summarize(const Comparison& result);

[[nodiscard]] std::string report(const Comparison& result);
/// One page that needs no other file and runs no script.
[[nodiscard]] std::string html_report(const Comparison& result);
void print_json(const Comparison& result);

}  // namespace goldshard::cli
