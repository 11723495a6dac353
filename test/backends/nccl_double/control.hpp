#pragma once

#include <string>
#include <vector>

// A strict stand-in for the CUDA and NCCL calls that the plug-in makes, and the tests' handle on
// it.
//
// Device pointers fault when the host touches them. Nothing runs before its stream is queried or
// synchronized, and a non-blocking communicator queues nothing before it has been polled. Aborting
// one waits for its other members to do so.
namespace goldshard::nccl_double {

enum class Fault {
  /// The call returns an error.
  refuses,
  /// An NCCL call succeeds, and the communicator later reports an error.
  fails_later,
  /// An NCCL call succeeds, and its work never ends.
  stalls,
};

struct Setup {
  int devices = 8;
  /// The first such call on `faulty_device` has the fault.
  std::string faulty_call = {};
  int faulty_device = 1;
  Fault fault = Fault::refuses;
};

void reset(const Setup& setup = {});

/// Lets the calling thread see only these GPUs, numbered from 0, as a scheduler does to a process.
void confine_to(const std::vector<int>& gpus);

/// Misuse since the last `reset`, and whatever has not been released.
[[nodiscard]] std::vector<std::string> complaints();

}  // namespace goldshard::nccl_double
