#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/count.hpp"

namespace goldshard::cli {

struct Explanation {
  const graph::Graph& model;
  Layout layout;
  Shape batch;
  /// The model, the layout and the batch, as a sentence.
  std::string title;
  bool is_counted = false;
  std::vector<ExplainedRank> ranks = {};
  std::optional<Forecast> forecast = {};

  /// All ranks, or of many counted ones the first of each stage.
  [[nodiscard]] std::vector<int> listed_ranks() const;
};

/// For people, with whatever repeats folded.
[[nodiscard]] std::string report(const Explanation& step);

// The parts of it that the web page has too.
[[nodiscard]] std::string memory_heading(const Explanation& step);
[[nodiscard]] std::string replica_name(const Layout& layout, int rank);
/// "F0" or "B3", and "C0" for a forward pass that only counts.
[[nodiscard]] std::string brief_name(const ExplainedPhase& pass);

/// One page without scripts. Each picture is an svg element with an id, and stands on its own.
[[nodiscard]] std::string html_report(const Explanation& step);

void print_json(const Explanation& step, std::optional<std::int64_t> estimated_peak_bytes);

/// In the Trace Event Format, which Perfetto and chrome://tracing open.
[[nodiscard]] std::string timeline(const std::vector<ExplainedRank>& ranks);

}  // namespace goldshard::cli
