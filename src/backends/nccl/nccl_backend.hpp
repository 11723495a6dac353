#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/backend.hpp>

#include "backends/nccl/clique.hpp"
#include "backends/nccl/device.hpp"
#include "backends/nccl/teardown.hpp"

namespace goldshard::nccl {

/// Payloads travel from GPU to GPU; headers, sizes and failures travel through a host backend.
///
/// NCCL hangs or reads garbage unless both sides agree on a size, and cannot say whom it waits for.
/// So two ranks enter NCCL only after they have met on the host, with nothing else left to wait
/// for, and every stall that a program can cause is the host's to report. A failure, too, stops
/// only the host: aborting a communicator waits for peers, so it is left until all have finished.
class NcclBackend final : public Backend {
 public:
  NcclBackend(std::unique_ptr<Backend> host, const WorldOptions& options,
              std::shared_ptr<Teardown> teardown);
  ~NcclBackend() override;

  /// Picks a GPU and joins the world's communicator. Collective.
  void start();

  [[nodiscard]] int rank() const override { return host_->rank(); }
  [[nodiscard]] int size() const override { return host_->size(); }
  void exchange(std::vector<Message>& messages, const DescribeCall& describe) override;
  void abort(const Failure& failure) override { host_->abort(failure); }
  std::optional<Failure> finish() override { return host_->finish(); }
  std::optional<Buffer> vendor_reduce(const VendorCall& call, const Buffer& input,
                                      const DescribeCall& describe) override;

 private:
  struct Gpu {
    Stream stream;
    DeviceMemory outgoing;
    DeviceMemory incoming;
    std::vector<DeviceMemory> operands;  // Of the reduction that is under way, or has failed.
    std::map<std::vector<int>, Clique> cliques;  // By their members.
  };

  template <class Work>
  void on_gpu(Work work);
  std::vector<std::string> meet(const std::vector<int>& members, const std::string& note,
                                const DescribeCall& describe);
  Clique& clique_of(const std::vector<int>& members, const DescribeCall& describe);
  void throw_if_failed(const DescribeCall& describe) const;
  [[nodiscard]] Watchdog watch(const std::vector<int>& members, const DescribeCall& describe) const;
  [[nodiscard]] Buffer swap(int peer, const Buffer& out, std::int64_t in_bytes,
                            const DescribeCall& describe);

  std::unique_ptr<Backend> host_;
  std::chrono::milliseconds timeout_;
  std::vector<int> everyone_;
  int device_ = 0;
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<Teardown> teardown_;
};

}  // namespace goldshard::nccl
