#pragma once

#include "model/architecture.hpp"

namespace goldshard::models {

/// Where a config keeps its rotary settings. transformers 5 has them in `rope_parameters`; 4 has
/// `rope_scaling` beside keys at the top, which serve for whatever the object lacks.
struct RopeKeys {
  const char* theta = "rope_theta";
  double default_theta = 1e4;
  /// The share of a head that turns. Without a default, all of it must.
  const char* share = "partial_rotary_factor";
  std::optional<double> default_share = {};
  /// For `rope_parameters` that hold an object for each type of layer.
  std::string layer_type = {};
  /// Whether the types "su" and "yarn" mean "longrope".
  bool has_old_longrope = false;
  /// The size of a head.
  const char* head_dim = "head_dim";
};

/// Nothing if no feature turns.
[[nodiscard]] std::optional<Rope> read_rope(const Config& config, std::int64_t head_dim,
                                            const RopeKeys& keys = {});

/// The square of YaRN's gain for `mscale_all_dim`, by which DeepSeek multiplies its scores.
[[nodiscard]] double read_score_gain(const Config& config);

}  // namespace goldshard::models
