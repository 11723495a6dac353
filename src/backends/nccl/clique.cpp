#include "backends/nccl/clique.hpp"

#include <optional>

namespace goldshard::nccl {
namespace {

// Success means only "queued", and so does "in progress".
void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  std::string message = std::string(call) + " failed: " + ncclGetErrorString(status);
  if (const std::string detail = ncclGetLastError(nullptr); !detail.empty()) {
    message += ": " + detail;
  }
  throw CommError(message);
}

struct Element {
  ncclDataType_t type;
  int bytes;
};

std::optional<Element> element_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return Element{ncclFloat32, 4};
    case DType::f16:
      return Element{ncclFloat16, 2};
    case DType::bf16:
      return Element{ncclBfloat16, 2};
    case DType::f64:
      return Element{ncclFloat64, 8};
    case DType::i8:
      return Element{ncclInt8, 1};
    case DType::u8:
      return Element{ncclUint8, 1};
    case DType::i32:
      return Element{ncclInt32, 4};
    case DType::u32:
      return Element{ncclUint32, 4};
    case DType::i64:
      return Element{ncclInt64, 8};
    case DType::u64:
      return Element{ncclUint64, 8};
    default:
      return std::nullopt;
  }
}

ncclRedOp_t op_of(ReduceOp op) {
  if (op == ReduceOp::avg) return ncclAvg;
  if (op == ReduceOp::min) return ncclMin;
  if (op == ReduceOp::max) return ncclMax;
  return op == ReduceOp::prod ? ncclProd : ncclSum;
}

}  // namespace

ncclUniqueId Clique::new_id() {
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return id;
}

void Clique::join(const ncclUniqueId& id, int size, int rank, const Watchdog& watchdog) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  const ncclResult_t status = ncclCommInitRankConfig(&comm, size, id, rank, &config);
  comm_.reset(comm);
  check(status, "ncclCommInitRankConfig");
  await("ncclCommInitRankConfig", nullptr, watchdog);
}

// The work is on the stream only once the communicator has stopped saying "in progress".
void Clique::await(const char* call, const Stream* stream, const Watchdog& watchdog) {
  while (true) {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_.get(), &state), "ncclCommGetAsyncError");
    check(state, call);
    if (state == ncclSuccess && (stream == nullptr || stream->is_idle())) return;
    watchdog();
  }
}

void Clique::swap(int peer, const void* out, std::int64_t out_bytes, void* in,
                  std::int64_t in_bytes, const Stream& stream, const Watchdog& watchdog) {
  ncclResult_t sent = ncclSuccess;
  ncclResult_t received = ncclSuccess;
  check(ncclGroupStart(), "ncclGroupStart");
  if (out_bytes > 0) sent = ncclSend(out, out_bytes, ncclUint8, peer, comm_.get(), stream.get());
  if (in_bytes > 0) received = ncclRecv(in, in_bytes, ncclUint8, peer, comm_.get(), stream.get());
  const ncclResult_t launched = ncclGroupEnd();  // A group must be closed, even after an error.
  check(sent, "ncclSend");
  check(received, "ncclRecv");
  check(launched, "ncclGroupEnd");
  await("NCCL's send and receive", &stream, watchdog);
}

bool Clique::can_reduce(DType dtype) {
  return element_of(dtype).has_value();
}

void Clique::reduce(const VendorCall& call, const void* input, void* result,
                    std::int64_t bytes_of_result, const Stream& stream, const Watchdog& watchdog) {
  const auto [type, bytes] = element_of(call.dtype).value();
  const std::size_t count = bytes_of_result / bytes;
  const ncclRedOp_t op = op_of(call.op);
  ncclComm_t comm = comm_.get();
  if (call.kind == VendorCall::Kind::all_reduce) {
    check(ncclAllReduce(input, result, count, type, op, comm, stream.get()), "ncclAllReduce");
  } else if (call.kind == VendorCall::Kind::reduce) {
    check(ncclReduce(input, result, count, type, op, call.root, comm, stream.get()), "ncclReduce");
  } else {
    check(ncclReduceScatter(input, result, count, type, op, comm, stream.get()),
          "ncclReduceScatter");
  }
  await("NCCL's reduction", &stream, watchdog);
}

}  // namespace goldshard::nccl
