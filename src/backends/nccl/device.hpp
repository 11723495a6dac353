#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include <goldshard/core/error.hpp>

// The little of CUDA that staging needs. Everything acts on the thread's current device.
namespace goldshard::nccl {

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw CommError(std::string(call) + " failed: " + cudaGetErrorString(status));
}

struct Release {
  void operator()(void* memory) const { cudaFree(memory); }
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
};

using DeviceMemory = std::unique_ptr<void, Release>;

[[nodiscard]] inline DeviceMemory allocate_on_device(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "cudaMalloc");
  return DeviceMemory(memory);
}

class Stream {
 public:
  Stream() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    stream_.reset(stream);
  }

  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }

  [[nodiscard]] bool is_idle() const {
    const cudaError_t status = cudaStreamQuery(get());
    if (status != cudaErrorNotReady) check(status, "cudaStreamQuery");
    return status == cudaSuccess;
  }

  /// Blocks, so nothing that depends on a peer may be on the stream.
  void copy(void* to, const void* from, std::int64_t bytes, cudaMemcpyKind kind) const {
    check(cudaMemcpyAsync(to, from, bytes, kind, get()), "cudaMemcpyAsync");
    check(cudaStreamSynchronize(get()), "cudaStreamSynchronize");
  }

 private:
  std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Release> stream_;
};

}  // namespace goldshard::nccl
