#pragma once

#include <string>

#include <goldshard/optim/optimizer.hpp>

#include "io/safetensors.hpp"
#include "train/trace.hpp"

// An optimizer's state as global tensors, which any layout can read back:
// <parameter>.exp_avg, <parameter>.exp_avg_sq and the i64 scalar <parameter>.step.
namespace goldshard {

/// This rank's parts of those tensors.
[[nodiscard]] Trace optimizer_records(const Optimizer& optimizer);

/// The global tensor that the ranks' records of this name make up, on rank 0; an empty tensor on
/// the others. Collective.
[[nodiscard]] Tensor gather_whole(const Trace& mine, const std::string& name, const Group& world);

/// Reads this rank's parts, and no others, from a file of such tensors. Collective.
void load_optimizer(Optimizer& optimizer, const SafetensorsReader& file, double loss_scale);

}  // namespace goldshard
