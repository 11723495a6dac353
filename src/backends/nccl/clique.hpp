#pragma once

#include <nccl.h>

#include <functional>

#include <goldshard/comm/backend.hpp>

#include "backends/nccl/device.hpp"

namespace goldshard::nccl {

/// Is called between polls, and throws to give up.
using Watchdog = std::function<void()>;

/// One rank's NCCL communicator. It is non-blocking, so that no call but `abort` can hang: every
/// wait is a loop that polls for asynchronous errors and asks a watchdog. A wait that throws may
/// leave a kernel stuck, and then freeing device memory blocks until the `abort`.
class Clique {
 public:
  [[nodiscard]] static ncclUniqueId new_id();

  void join(const ncclUniqueId& id, int size, int rank, const Watchdog& watchdog);

  /// Cancels its work and releases it. It may wait until the host's other members do so too.
  void abort() { comm_.reset(); }

  /// Sends and receives bytes in device memory, in one group. Either count may be 0.
  void swap(int peer, const void* out, std::int64_t out_bytes, void* in, std::int64_t in_bytes,
            const Stream& stream, const Watchdog& watchdog);

  [[nodiscard]] static bool can_reduce(DType dtype);
  void reduce(const VendorCall& call, const void* input, void* result, std::int64_t bytes_of_result,
              const Stream& stream, const Watchdog& watchdog);

 private:
  struct Abort {
    void operator()(ncclComm_t comm) const { ncclCommAbort(comm); }
  };

  void await(const char* call, const Stream* stream, const Watchdog& watchdog);

  std::unique_ptr<std::remove_pointer_t<ncclComm_t>, Abort> comm_;
};

}  // namespace goldshard::nccl
