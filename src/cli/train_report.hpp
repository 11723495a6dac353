#pragma once

#include <cstdint>
#include <string>

#include "train/train.hpp"

namespace goldshard::cli {

/// What a run set out to do.
struct TrainPlan {
  std::int64_t steps;
  std::int64_t tokens_per_step;
};

/// "[#####...............] 75/300  loss 3.1416  12,345 tokens/s  4 s left".
[[nodiscard]] std::string progress_line(const Training& training, const TrainPlan& plan);

[[nodiscard]] std::string report(const Training& training, const TrainPlan& plan);
void print_json(const Training& training, const TrainPlan& plan);

}  // namespace goldshard::cli
