#pragma once

#include "compare/compare.hpp"

namespace goldshard {

/// The peak memory of `compare`, in bytes. `stock` needs only its manifest and what is missing.
[[nodiscard]] double estimate_comparison(const Comparison& stock, const ModelConfig& config);

}  // namespace goldshard
