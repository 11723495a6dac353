#include <atomic>
#include <future>

#include <goldshard/comm/plugin.hpp>

#include "backends/nccl/nccl_backend.hpp"

namespace goldshard::nccl {
namespace {

using Ranks = std::vector<std::unique_ptr<NcclBackend>>;

// Starting is collective, so every rank needs a thread. The first takes the caller's, on which a
// host like MPI must stay.
void start_all(const Ranks& ranks) {
  std::atomic<bool> failed = false;
  const auto start = [&](NcclBackend& backend) {
    try {
      backend.start();
    } catch (const std::exception& error) {
      const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
      backend.abort({backend.rank(), error.what(), bad_input});
      failed = true;
    }
  };
  {
    std::vector<std::future<void>> others;  // Each waits for its thread when it is destroyed.
    for (std::size_t i = 1; i < ranks.size(); ++i) {
      others.push_back(std::async(std::launch::async, start, std::ref(*ranks[i])));
    }
    start(*ranks[0]);
  }
  if (!failed) return;
  Failure failure;
  for (const auto& backend : ranks) failure = backend->finish().value_or(failure);
  if (failure.bad_input) throw InputError(failure.message);
  throw CommError(failure.message);
}

}  // namespace
}  // namespace goldshard::nccl

int goldshard_plugin_version() {
  return goldshard::plugin_version;
}

void goldshard_plugin_connect(const goldshard::WorldOptions& options,
                              const goldshard::Connect& connect_host,
                              goldshard::Backends& backends) {
  using namespace goldshard::nccl;
  const auto teardown = std::make_shared<Teardown>();
  Ranks ranks;
  for (auto& host : connect_host(options)) {
    ranks.push_back(std::make_unique<NcclBackend>(std::move(host), options, teardown));
  }
  start_all(ranks);
  for (auto& backend : ranks) backends.push_back(std::move(backend));
}
