#pragma once

#include "model/weights/model_source.hpp"

namespace goldshard {

/// Random weights that provoke the faults which mild ones hide. docs/numerics.md defines them.
[[nodiscard]] ModelSource with_harsh_weights(const ModelConfig& config, std::uint64_t seed);

}  // namespace goldshard
