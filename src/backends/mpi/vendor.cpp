#include "backends/mpi/vendor.hpp"

#include <climits>

#include "backends/host_buffer.hpp"
#include "backends/mpi/check.hpp"

namespace goldshard::mpi {
namespace {

// Narrow integers are left out: some MPIs saturate where ours wrap.
std::optional<MPI_Datatype> type_of(DType dtype) {
  if (dtype == DType::f32) return MPI_FLOAT;
  if (dtype == DType::f64) return MPI_DOUBLE;
  if (dtype == DType::i32) return MPI_INT32_T;
  if (dtype == DType::u32) return MPI_UINT32_T;
  if (dtype == DType::i64) return MPI_INT64_T;
  if (dtype == DType::u64) return MPI_UINT64_T;
  return std::nullopt;
}

std::optional<MPI_Op> op_of(ReduceOp op) {
  if (op == ReduceOp::sum) return MPI_SUM;
  if (op == ReduceOp::min) return MPI_MIN;
  if (op == ReduceOp::max) return MPI_MAX;
  if (op == ReduceOp::prod) return MPI_PROD;
  return std::nullopt;
}

}  // namespace

MPI_Comm Vendor::communicator_of(const std::vector<int>& members) {
  if (const auto known = communicators_.find(members); known != communicators_.end()) {
    return known->second;
  }
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  constexpr int tag = 2;  // Not one of the wire's.
  check(MPI_Comm_group(world_, &all), "MPI_Comm_group");
  check(MPI_Group_incl(all, static_cast<int>(members.size()), members.data(), &some),
        "MPI_Group_incl");
  check(MPI_Comm_create_group(world_, some, tag, &comm), "MPI_Comm_create_group");
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  return communicators_[members] = comm;
}

std::optional<Buffer> Vendor::reduce(const VendorCall& call, const Buffer& input) {
  const std::optional<MPI_Datatype> type = type_of(call.dtype);
  const std::optional<MPI_Op> op = op_of(call.op);
  if (!type || !op) return std::nullopt;
  int element_bytes = 0;
  check(MPI_Type_size(*type, &element_bytes), "MPI_Type_size");
  if (input.size / element_bytes > INT_MAX) {
    throw InputError("MPI's own reductions take fewer than 2^31 elements; reduce it in parts");
  }

  const HostBuffer result(result_bytes(call, input.size));
  const int count = static_cast<int>(result.buffer.size / element_bytes);
  if (count == 0) return result.buffer;
  MPI_Comm comm = communicator_of(call.members);
  const void* data = input.data.get();
  if (call.kind == VendorCall::Kind::all_reduce) {
    check(MPI_Allreduce(data, result.data, count, *type, *op, comm), "MPI_Allreduce");
  } else if (call.kind == VendorCall::Kind::reduce) {
    check(MPI_Reduce(data, result.data, count, *type, *op, call.root, comm), "MPI_Reduce");
  } else {
    check(MPI_Reduce_scatter_block(data, result.data, count, *type, *op, comm),
          "MPI_Reduce_scatter_block");
  }
  return result.buffer;
}

void Vendor::close() {
  for (auto& [members, comm] : communicators_) MPI_Comm_free(&comm);
  communicators_.clear();
}

}  // namespace goldshard::mpi
