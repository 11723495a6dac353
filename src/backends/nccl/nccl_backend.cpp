#include "backends/nccl/nccl_backend.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/host_buffer.hpp"
#include "backends/nccl/gpu_choice.hpp"
#include "backends/patience.hpp"
#include "comm/stalls.hpp"

namespace goldshard::nccl {
namespace {

// Allocated once, since allocating can wait for a kernel that is itself waiting for this rank.
constexpr std::int64_t staging_bytes = 8 << 20;

// The host carries a header with its payload's size at the end.
Message announcement_of(const Message& message) {
  Message announcement{message.peer, message.header};
  announcement.header.append(reinterpret_cast<const char*>(&message.payload.size),
                             sizeof(std::int64_t));
  return announcement;
}

std::int64_t take_size(std::string& header) {
  std::int64_t size = 0;
  std::memcpy(&size, header.data() + header.size() - sizeof(size), sizeof(size));
  header.resize(header.size() - sizeof(size));
  return size;
}

}  // namespace

NcclBackend::NcclBackend(std::unique_ptr<Backend> host, const WorldOptions& options,
                         std::shared_ptr<Teardown> teardown)
    : host_(std::move(host)),
      timeout_(options.timeout),
      everyone_(options.size),
      teardown_(std::move(teardown)) {
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

// Whoever lets go of the GPU last frees its memory, and by then no kernel is left.
NcclBackend::~NcclBackend() {
  if (!gpu_) return;
  cudaSetDevice(device_);
  for (auto& entry : gpu_->cliques) {
    teardown_->start([gpu = gpu_, device = device_, &clique = entry.second] {
      cudaSetDevice(device);
      clique.abort();
    });
  }
  gpu_.reset();
}

// After an error nothing that was queued can be trusted, so the whole world stops.
template <class Work>
void NcclBackend::on_gpu(Work work) {
  try {
    check(cudaSetDevice(device_), "cudaSetDevice");
    work();
  } catch (const std::exception& error) {
    host_->abort({rank(), rank_list({rank()}) + " failed: " + error.what()});
    throw;
  }
}

// Returns every member's note.
std::vector<std::string> NcclBackend::meet(const std::vector<int>& members, const std::string& note,
                                           const DescribeCall& describe) {
  std::vector<Message> messages;
  for (const int member : members) {
    if (member != rank()) messages.push_back({member, note});
  }
  host_->exchange(messages, describe);
  std::vector<std::string> notes;
  notes.reserve(members.size());
  auto next = messages.begin();
  for (const int member : members) notes.push_back(member == rank() ? note : (next++)->header);
  return notes;
}

void NcclBackend::start() {
  const DescribeCall describe = [] { return "the start of NCCL"; };
  device_ = choose_gpu(meet(everyone_, visible_gpus(), describe), rank());
  on_gpu([&] {
    gpu_ = std::make_shared<Gpu>();  // No braced list: g++ 11 leaks from one that throws.
    gpu_->outgoing = allocate_on_device(staging_bytes);
    gpu_->incoming = allocate_on_device(staging_bytes);
    clique_of(everyone_, describe);
  });
}

Clique& NcclBackend::clique_of(const std::vector<int>& members, const DescribeCall& describe) {
  if (const auto known = gpu_->cliques.find(members); known != gpu_->cliques.end()) {
    return known->second;
  }
  ncclUniqueId id = members[0] == rank() ? Clique::new_id() : ncclUniqueId{};
  meet(members, {id.internal, sizeof(id.internal)}, describe)[0].copy(id.internal, sizeof(id));
  const auto place = std::find(members.begin(), members.end(), rank()) - members.begin();
  Clique& clique = gpu_->cliques[members];
  clique.join(id, static_cast<int>(members.size()), static_cast<int>(place),
              watch(members, describe));
  return clique;
}

void NcclBackend::throw_if_failed(const DescribeCall& describe) const {
  std::vector<Message> none;
  host_->exchange(none, describe);
}

Watchdog NcclBackend::watch(const std::vector<int>& members, const DescribeCall& describe) const {
  return [this, members, &describe, patience = Patience()] {
    throw_if_failed(describe);
    if (patience.pause() > timeout_) {
      throw CommError(timed_out(rank(), members, "NCCL, during " + describe(), timeout_));
    }
  };
}

Buffer NcclBackend::swap(int peer, const Buffer& out, std::int64_t in_bytes,
                         const DescribeCall& describe) {
  const HostBuffer in(in_bytes);
  const auto& [stream, outgoing, incoming, operands, cliques] = *gpu_;
  meet({peer}, {}, describe);
  for (std::int64_t done = 0; done < std::max(out.size, in_bytes); done += staging_bytes) {
    const std::int64_t up = std::clamp<std::int64_t>(out.size - done, 0, staging_bytes);
    const std::int64_t down = std::clamp<std::int64_t>(in_bytes - done, 0, staging_bytes);
    if (up > 0) stream.copy(outgoing.get(), out.data.get() + done, up, cudaMemcpyHostToDevice);
    clique_of(everyone_, describe)
        .swap(peer, outgoing.get(), up, incoming.get(), down, stream, watch({peer}, describe));
    if (down > 0) stream.copy(in.data + done, incoming.get(), down, cudaMemcpyDeviceToHost);
  }
  return in.buffer;
}

void NcclBackend::exchange(std::vector<Message>& messages, const DescribeCall& describe) {
  std::vector<Message> replies(messages.size());
  std::transform(messages.begin(), messages.end(), replies.begin(), announcement_of);
  host_->exchange(replies, describe);

  // Pairs take turns in the order of rank XOR peer, which is the same for both, and lets disjoint
  // pairs work at once.
  std::vector<std::size_t> turns(messages.size());
  std::iota(turns.begin(), turns.end(), 0);
  std::sort(turns.begin(), turns.end(), [&](std::size_t a, std::size_t b) {
    return (messages[a].peer ^ rank()) < (messages[b].peer ^ rank());
  });
  on_gpu([&] {
    for (const std::size_t i : turns) {
      const std::int64_t in_bytes = take_size(replies[i].header);
      if (in_bytes == 0 && messages[i].payload.size == 0) continue;
      replies[i].payload = swap(messages[i].peer, messages[i].payload, in_bytes, describe);
    }
  });
  messages = std::move(replies);
}

std::optional<Buffer> NcclBackend::vendor_reduce(const VendorCall& call, const Buffer& input,
                                                 const DescribeCall& describe) {
  if (!Clique::can_reduce(call.dtype)) return std::nullopt;
  const HostBuffer result(result_bytes(call, input.size));
  if (input.size == 0) return result.buffer;
  throw_if_failed(describe);  // Or the copies below might wait behind a stuck kernel.
  on_gpu([&] {
    const Stream& stream = gpu_->stream;
    Clique& clique = clique_of(call.members, describe);
    // Whole, since NCCL chooses its order of addition by the size.
    void* in = gpu_->operands.emplace_back(allocate_on_device(input.size)).get();
    void* out = gpu_->operands.emplace_back(allocate_on_device(result.buffer.size)).get();
    stream.copy(in, input.data.get(), input.size, cudaMemcpyHostToDevice);
    meet(call.members, {}, describe);
    clique.reduce(call, in, out, result.buffer.size, stream, watch(call.members, describe));
    if (call.kind != VendorCall::Kind::reduce || call.members[call.root] == rank()) {
      stream.copy(result.data, out, result.buffer.size, cudaMemcpyDeviceToHost);
    }
    gpu_->operands.clear();
  });
  return result.buffer;
}

}  // namespace goldshard::nccl
