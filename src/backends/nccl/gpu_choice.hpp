#pragma once

#include <string>
#include <vector>

// Gives each rank a GPU of its own. Device numbers cannot tell GPUs apart: where a scheduler
// confines each process to one, all of them see a device 0.
namespace goldshard::nccl {

/// The identities of the GPUs that this process sees, a line for each device.
[[nodiscard]] std::string visible_gpus();

/// The device number for `rank`, from every rank's `visible_gpus`. Ranks that see the same GPUs
/// take them in order. Throws InputError if there are too few.
[[nodiscard]] int choose_gpu(const std::vector<std::string>& visible, int rank);

}  // namespace goldshard::nccl
