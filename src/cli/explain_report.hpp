#pragma once

#include <string>
#include <vector>

#include "train/explain.hpp"

namespace goldshard::cli {

using Explanation = std::vector<ExplainedRank>;

/// For people, with whatever repeats folded.
[[nodiscard]] std::string report(const Explanation& ranks, const Layout& layout);

void print_json(const Explanation& ranks, const Layout& layout, std::int64_t estimated_peak_bytes);

/// In the Trace Event Format, which Perfetto and chrome://tracing open.
[[nodiscard]] std::string timeline(const Explanation& ranks);

}  // namespace goldshard::cli
