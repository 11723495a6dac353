#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "backends/nccl_double/machine.hpp"

namespace goldshard::nccl_double {
namespace {

thread_local int device_of_thread = 0;
thread_local std::vector<int> confinement;

int device_count() {
  return confinement.empty() ? machine().setup.devices : static_cast<int>(confinement.size());
}

int gpu_of(int device) {
  return confinement.empty() ? device : confinement[device];
}

cudaError_t reject(const std::string& why) {
  machine().misuse.push_back(why);
  return cudaErrorInvalidValue;
}

bool drain(cudaStream_t stream) {
  while (!stream->steps.empty() && stream->steps.front()()) stream->steps.pop_front();
  return stream->steps.empty();
}

}  // namespace

Machine& machine() {
  static Machine instance;
  return instance;
}

int current_device() {
  return gpu_of(device_of_thread);
}

void confine_to(const std::vector<int>& gpus) {
  confinement = gpus;
}

std::byte* Machine::resolve(const void* pointer, std::size_t size, int device) {
  const auto* address = static_cast<const std::byte*>(pointer);
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  auto& [base, allocation] = *std::prev(after);
  const std::size_t offset = address - base;
  if (allocation.device != device || offset + size > allocation.bytes.size()) return nullptr;
  return allocation.bytes.data() + offset;
}

std::optional<Fault> Machine::take_fault(const std::string& call, int device) {
  if (call != setup.faulty_call || device != setup.faulty_device) return std::nullopt;
  setup.faulty_call.clear();
  return setup.fault;
}

void reset(const Setup& setup) {
  const std::lock_guard lock(machine().mutex);
  machine().setup = setup;
  machine().misuse.clear();
}

std::vector<std::string> complaints() {
  const std::lock_guard lock(machine().mutex);
  std::vector<std::string> all = machine().misuse;
  if (!machine().allocations.empty()) all.emplace_back("device memory was not freed");
  if (!machine().streams.empty()) all.emplace_back("a stream was not destroyed");
  if (machine().communicators != 0) all.emplace_back("a communicator was not released");
  return all;
}

}  // namespace goldshard::nccl_double

using namespace goldshard::nccl_double;

// The names are CUDA's.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) {
  const std::lock_guard lock(machine().mutex);
  *count = device_count();
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const std::lock_guard lock(machine().mutex);
  if (device < 0 || device >= device_count()) return reject("no such device");
  *properties = {};
  properties->uuid.bytes[15] = static_cast<char>(gpu_of(device));
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const std::lock_guard lock(machine().mutex);
  if (device < 0 || device >= device_count()) return reject("no such device");
  device_of_thread = device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  const std::lock_guard lock(machine().mutex);
  if (machine().take_fault("cudaMalloc", current_device())) return cudaErrorMemoryAllocation;
  *pointer = nullptr;
  if (size == 0) return cudaSuccess;
  *pointer = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  machine().allocations[static_cast<std::byte*>(*pointer)] = {
      current_device(), std::vector<std::byte>(size, std::byte{0xa5})};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  const std::lock_guard lock(machine().mutex);
  const auto found = machine().allocations.find(static_cast<std::byte*>(pointer));
  if (found == machine().allocations.end()) return reject("cudaFree of an unknown pointer");
  for (cudaStream_t stream : machine().streams) {
    if (stream->device == found->second.device && !drain(stream)) {
      return reject("cudaFree would wait for a kernel that waits for a peer");
    }
  }
  munmap(pointer, found->second.bytes.size());
  machine().allocations.erase(found);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::lock_guard lock(machine().mutex);
  *stream = new CUstream_st{.device = current_device()};
  machine().streams.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (machine().streams.erase(stream) == 0) return reject("an unknown stream");
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (!machine().streams.contains(stream)) return reject("an unknown stream");
  if (stream->device != current_device()) return reject("a stream of another device");
  if (machine().take_fault("cudaMemcpyAsync", stream->device)) return cudaErrorInvalidValue;
  std::byte* device_to = machine().resolve(to, size, stream->device);
  const std::byte* device_from = machine().resolve(from, size, stream->device);
  const bool up = kind == cudaMemcpyHostToDevice && device_to != nullptr && device_from == nullptr;
  const bool down =
      kind == cudaMemcpyDeviceToHost && device_to == nullptr && device_from != nullptr;
  if (!up && !down) return reject("a copy's pointers do not fit its direction and size");
  stream->steps.emplace_back([=] {
    std::memcpy(up ? device_to : to, up ? from : device_from, size);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (!machine().streams.contains(stream)) return reject("an unknown stream");
  if (stream->steps.empty()) return cudaSuccess;
  if (!std::exchange(stream->was_queried, true) || !drain(stream)) return cudaErrorNotReady;
  stream->was_queried = false;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (!machine().streams.contains(stream)) return reject("an unknown stream");
  return drain(stream) ? cudaSuccess : reject("a blocking wait for a peer, who may be dead");
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
