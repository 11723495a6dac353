#pragma once

#include <mpi.h>

#include <map>
#include <optional>
#include <vector>

#include <goldshard/comm/backend.hpp>

namespace goldshard::mpi {

/// MPI's own reductions. MPI has no f16, bf16 or average.
class Vendor {
 public:
  explicit Vendor(MPI_Comm world) : world_(world) {}

  [[nodiscard]] std::optional<Buffer> reduce(const VendorCall& call, const Buffer& input);
  /// Frees the communicators. Collective.
  void close();

 private:
  MPI_Comm communicator_of(const std::vector<int>& members);

  MPI_Comm world_;
  std::map<std::vector<int>, MPI_Comm> communicators_;
};

}  // namespace goldshard::mpi
