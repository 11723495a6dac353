#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "backends/nccl_double/control.hpp"

/// What a `cudaStream_t` points to.
struct CUstream_st {  // NOLINT(readability-identifier-naming)
  int device = 0;
  /// Each step returns whether it has ended, and is called again until it has.
  std::deque<std::function<bool()>> steps;
  bool was_queried = false;
};

namespace goldshard::nccl_double {

/// All the GPUs. Every call holds the mutex.
struct Machine {
  struct Allocation {
    int device;
    std::vector<std::byte> bytes;
  };

  std::mutex mutex;
  std::condition_variable aborted;
  Setup setup;
  std::vector<std::string> misuse;
  std::map<const std::byte*, Allocation> allocations;
  std::set<cudaStream_t> streams;
  int communicators = 0;

  /// The memory behind `size` bytes at a device pointer, or null if `device` has no such range.
  [[nodiscard]] std::byte* resolve(const void* pointer, std::size_t size, int device);
  [[nodiscard]] std::optional<Fault> take_fault(const std::string& call, int device);
};

[[nodiscard]] Machine& machine();
/// The GPU itself, whatever number the thread knows it by.
[[nodiscard]] int current_device();

}  // namespace goldshard::nccl_double
