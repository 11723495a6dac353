#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/backend.hpp>

#include "backends/nccl/clique.hpp"
#include "backends/nccl/device.hpp"

namespace goldshard::nccl {

/// Payloads travel from GPU to GPU; headers, sizes and failures travel through a host backend.
///
/// NCCL hangs or reads garbage unless both sides agree on a size, and cannot say whom it waits for.
/// So two ranks enter NCCL only after they have met on the host, with nothing else left to wait
/// for, and every stall that a program can cause is the host's to report.
class NcclBackend final : public Backend {
 public:
  NcclBackend(std::unique_ptr<Backend> host, const WorldOptions& options);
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
    std::map<std::vector<int>, Clique> cliques;  // By their members. Released first.
  };

  template <class Work>
  void on_gpu(Work work);
  std::vector<std::string> meet(const std::vector<int>& members, const std::string& note,
                                const DescribeCall& describe);
  [[nodiscard]] int choose_device(const DescribeCall& describe);
  Clique& clique_of(const std::vector<int>& members, const DescribeCall& describe);
  [[nodiscard]] Watchdog watch(const std::vector<int>& members, const DescribeCall& describe) const;
  [[nodiscard]] Buffer swap(int peer, const Buffer& out, std::int64_t in_bytes,
                            const DescribeCall& describe);

  std::unique_ptr<Backend> host_;
  std::chrono::milliseconds timeout_;
  std::vector<int> everyone_;
  int device_ = 0;
  std::optional<Gpu> gpu_;
};

}  // namespace goldshard::nccl
