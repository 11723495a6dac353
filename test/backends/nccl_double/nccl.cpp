#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "backends/nccl_double/arithmetic.hpp"
#include "backends/nccl_double/machine.hpp"

namespace goldshard::nccl_double {
namespace {

struct Member;

struct Work {
  std::string call;
  std::shared_ptr<Member> member;
  cudaStream_t stream;
  std::size_t count;
  ncclDataType_t type;
  int peer = 0;  // Or the root.
  ncclRedOp_t op = ncclSum;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  bool done = false;
};

struct Member {
  std::shared_ptr<std::vector<std::weak_ptr<Member>>> clique;
  int rank = 0;
  int device = 0;
  bool starting = true;
  bool stalled = false;
  bool aborted = false;
  ncclResult_t error = ncclSuccess;
  std::vector<Work> unlaunched;              // Reaches its stream when the communicator is polled.
  std::weak_ptr<std::vector<Work>> running;  // The kernel at the head of its stream.
};

using Clique = std::vector<std::weak_ptr<Member>>;

std::vector<std::shared_ptr<Clique>> cliques;  // An id is an index into this, plus one.
thread_local int group_depth = 0;
thread_local std::vector<Work> grouped;

ncclResult_t reject(const std::string& why, ncclResult_t code = ncclInvalidArgument) {
  machine().misuse.push_back(why);
  return code;
}

// What `rank` is running that could pair with `work`.
Work* counterpart(const Work& work, int rank, const std::string& call, int peer) {
  const std::shared_ptr<Member> other = (*work.member->clique)[rank].lock();
  const auto kernel = other && !other->aborted && !other->stalled ? other->running.lock() : nullptr;
  if (!kernel) return nullptr;
  for (Work& theirs : *kernel) {
    if (theirs.done || theirs.call != call || theirs.peer != peer) continue;
    if (theirs.count == work.count && theirs.type == work.type && theirs.op == work.op) {
      return &theirs;
    }
    work.member->error = reject(call + ": the ranks' arguments differ", ncclInvalidUsage);
  }
  return nullptr;
}

void try_receive(Work& work) {
  Work* send = counterpart(work, work.peer, "ncclSend", work.member->rank);
  if (send == nullptr) return;
  std::memcpy(work.output, send->input, work.count * size_of_type(work.type));
  work.done = send->done = true;
}

void try_reduce(const Work& work) {
  std::vector<Work*> all;
  std::vector<const std::byte*> inputs;
  for (int rank = 0; rank < std::ssize(*work.member->clique); ++rank) {
    if (all.emplace_back(counterpart(work, rank, work.call, work.peer)) == nullptr) return;
    inputs.push_back(all.back()->input);
  }
  for (Work* each : all) {
    const int rank = each->member->rank;
    each->done = true;
    if (work.call == "ncclReduce" && rank != work.peer) continue;
    const std::size_t first = work.call == "ncclReduceScatter" ? rank * work.count : 0;
    visit_type(work.type, [&]<class T>(T) {
      for (std::size_t i = 0; i < work.count; ++i) {
        const T total = reduce_element<T>(inputs, first + i, work.op);
        std::memcpy(each->output + i * sizeof(T), &total, sizeof(T));
      }
    });
  }
}

void launch(Member& member) {
  const auto kernel = std::make_shared<std::vector<Work>>(std::exchange(member.unlaunched, {}));
  kernel->front().stream->steps.emplace_back([kernel] {
    Member& self = *kernel->front().member;
    if (self.aborted) return true;
    self.running = kernel;
    for (Work& work : *kernel) {
      if (work.done || self.stalled || work.call == "ncclSend") continue;
      work.call == "ncclRecv" ? try_receive(work) : try_reduce(work);
    }
    return std::all_of(kernel->begin(), kernel->end(), [](const Work& work) { return work.done; });
  });
}

// False if the call itself fails.
bool plant_fault(const std::string& call, Member& member) {
  const std::optional<Fault> fault = machine().take_fault(call, member.device);
  if (fault == Fault::fails_later) member.error = ncclRemoteError;
  if (fault) member.stalled = true;
  return fault != Fault::refuses;
}

ncclResult_t end_group() {
  for (Work& work : grouped) work.member->unlaunched.push_back(work);
  return std::exchange(grouped, {}).empty() ? ncclSuccess : ncclInProgress;
}

// `input` holds `input_blocks` times the count.
ncclResult_t enqueue(Work work, const void* input, std::size_t input_blocks, void* output) {
  const std::lock_guard lock(machine().mutex);
  Member& member = *work.member;
  const std::size_t bytes = work.count * size_of_type(work.type);
  if (member.starting || !member.unlaunched.empty() || member.error != ncclSuccess) {
    return reject(work.call + " on a communicator that is not ready");
  }
  if (work.peer < 0 || work.peer >= std::ssize(*member.clique)) return reject("no such rank");
  if (work.type >= ncclNumTypes || work.op >= ncclNumOps) return reject("no such type or op");
  if (!machine().streams.contains(work.stream) || work.stream->device != member.device) {
    return reject(work.call + " on a stream of another device");
  }
  work.input = machine().resolve(input, bytes * input_blocks, member.device);
  work.output = machine().resolve(output, bytes, member.device);
  if ((work.call != "ncclRecv" && work.input == nullptr) ||
      (work.call != "ncclSend" && work.output == nullptr)) {
    return reject(work.call + " on memory that is not this device's");
  }
  if (!plant_fault(work.call, member)) return ncclSystemError;
  grouped.push_back(std::move(work));
  return group_depth > 0 ? ncclSuccess : end_group();
}

std::shared_ptr<Member>& member_of(ncclComm_t comm) {
  return *reinterpret_cast<std::shared_ptr<Member>*>(comm);
}

}  // namespace
}  // namespace goldshard::nccl_double

using namespace goldshard::nccl_double;

// The names are NCCL's.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  return result == ncclSystemError ? "unhandled system error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(machine().mutex);
  cliques.push_back(std::make_shared<Clique>());
  const std::size_t number = cliques.size();
  std::memcpy(id->internal + sizeof(id->internal) - sizeof(number), &number, sizeof(number));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const std::lock_guard lock(machine().mutex);
  std::size_t number = 0;
  std::memcpy(&number, id.internal + sizeof(id.internal) - sizeof(number), sizeof(number));
  if (number == 0 || number > cliques.size()) return reject("an id that nobody made");
  if (config->magic != 0xcafebeef) return reject("a config without its initializer");
  if (config->blocking != 0) return reject("a blocking communicator can hang");
  Clique& clique = *cliques[number - 1];
  if (clique.empty()) clique.resize(size);
  if (size != std::ssize(clique) || rank < 0 || rank >= size || clique[rank].lock()) {
    return reject("a wrong size or rank");
  }
  for (const auto& other : clique) {
    if (other.lock() && other.lock()->device == current_device()) {
      return reject("two ranks on one GPU", ncclInvalidUsage);
    }
  }
  const auto member = std::make_shared<Member>(Member{cliques[number - 1], rank, current_device()});
  if (!plant_fault("ncclCommInitRankConfig", *member)) return ncclSystemError;
  clique[rank] = member;
  ++machine().communicators;
  *comm = reinterpret_cast<ncclComm_t>(new std::shared_ptr(member));
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::lock_guard lock(machine().mutex);
  Member& member = *member_of(comm);
  const bool busy = member.starting || !member.unlaunched.empty();
  *state = member.error != ncclSuccess ? member.error : (busy ? ncclInProgress : ncclSuccess);
  const auto absent = [](const auto& other) { return other.expired(); };
  if (member.starting && !member.stalled) {
    member.starting = std::any_of(member.clique->begin(), member.clique->end(), absent);
  }
  if (!member.unlaunched.empty()) launch(member);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  std::unique_lock lock(machine().mutex);
  Member& member = *member_of(comm);
  member.aborted = true;
  member.unlaunched.clear();
  machine().aborted.notify_all();
  const auto may_go_on = [&] {
    const auto is_gone = [](const auto& other) { return other.expired() || other.lock()->aborted; };
    return !machine().misuse.empty() ||
           std::all_of(member.clique->begin(), member.clique->end(), is_gone);
  };
  if (!machine().aborted.wait_for(lock, std::chrono::seconds(10), may_go_on)) {
    reject("ncclCommAbort would wait for ever for the other ranks");
  }
  --machine().communicators;
  delete &member_of(comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::lock_guard lock(machine().mutex);
  if (group_depth == 0) return reject("ncclGroupEnd outside a group", ncclInvalidUsage);
  return --group_depth > 0 ? ncclSuccess : end_group();
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue({"ncclSend", member_of(comm), stream, count, type, peer}, input, 1, nullptr);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue({"ncclRecv", member_of(comm), stream, count, type, peer}, nullptr, 1, output);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({"ncclAllReduce", member_of(comm), stream, count, type, 0, op}, input, 1, output);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({"ncclReduce", member_of(comm), stream, count, type, root, op}, input, 1, output);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({"ncclReduceScatter", member_of(comm), stream, count, type, 0, op}, input,
                 member_of(comm)->clique->size(), output);
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
