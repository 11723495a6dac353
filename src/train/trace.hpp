#pragma once

#include <functional>
#include <string>
#include <vector>

#include <goldshard/comm/group.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {

/// One rank's part of a named tensor of a training step.
struct Traced {
  std::string name;
  Tensor value;
  Slice slice;
};

/// In the order in which they were computed. With micro-batches a name appears once for each.
using Trace = std::vector<Traced>;

/// Is shown each of them as it appears.
using Tracer = std::function<void(const Traced&)>;

/// Where a record that `collect` hands on came from.
struct Origin {
  int rank;
  /// Whether an earlier record had the same name and slice. The others tile the global tensor.
  bool is_replica;
};

/// Calls `visit` on rank 0 with every rank's records, one at a time, in rank order. Collective.
void collect(const Trace& mine, const Group& world,
             const std::function<void(const Traced&, const Origin&)>& visit);

}  // namespace goldshard
