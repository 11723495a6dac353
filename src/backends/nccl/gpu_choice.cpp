#include "backends/nccl/gpu_choice.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>

#include "backends/nccl/device.hpp"

namespace goldshard::nccl {
namespace {

using Gpus = std::vector<std::string>;
using Owners = std::map<std::string, int>;

// NCCL lets ranks share a GPU if it takes them for different hosts, which NCCL_HOSTID can name.
std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const char* id = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  return name.data() + std::string(" ") + (id != nullptr ? id : "");
}

Gpus lines_of(const std::string& text) {
  Gpus lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

// Takes a free GPU, or else one whose owner can move to another. `tried` holds those fought over.
bool seat(int rank, const std::vector<Gpus>& seen, Owners& owners, std::set<std::string>& tried) {
  for (const std::string& gpu : seen[rank]) {
    if (owners.try_emplace(gpu, rank).second) return true;
  }
  for (const std::string& gpu : seen[rank]) {
    if (!tried.insert(gpu).second || !seat(owners[gpu], seen, owners, tried)) continue;
    owners[gpu] = rank;
    return true;
  }
  return false;
}

}  // namespace

std::string visible_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw InputError(std::string("the nccl backend needs an NVIDIA GPU and its driver, but CUDA ") +
                     "says: " + cudaGetErrorString(status));
  }
  std::string lines;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
    lines += host_name();
    for (const char byte : properties.uuid.bytes) lines += ' ' + std::to_string(byte);
    lines += '\n';
  }
  return lines;
}

int choose_gpu(const std::vector<std::string>& visible, int rank) {
  std::vector<Gpus> seen(visible.size());
  std::transform(visible.begin(), visible.end(), seen.begin(), lines_of);
  Owners owners;
  for (int next = 0; next < std::ssize(seen); ++next) {
    std::set<std::string> tried;
    if (seat(next, seen, owners, tried)) continue;
    const auto rivals = std::count_if(seen.begin(), seen.end(), [&](const Gpus& gpus) {
      return std::all_of(gpus.begin(), gpus.end(), [&](auto& gpu) { return tried.contains(gpu); });
    });
    throw InputError("the nccl backend needs a GPU for each of the " + std::to_string(rivals) +
                     " ranks on this host, but sees " + std::to_string(tried.size()) +
                     "; use fewer ranks, or check CUDA_VISIBLE_DEVICES");
  }
  const Gpus& mine = seen[rank];
  const auto is_mine = [&](const std::string& gpu) {
    return owners.contains(gpu) && owners[gpu] == rank;
  };
  return static_cast<int>(std::find_if(mine.begin(), mine.end(), is_mine) - mine.begin());
}

}  // namespace goldshard::nccl
