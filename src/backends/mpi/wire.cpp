// A frame starts with one MPI message: a prefix, the payload if it is small, and the header. A
// large payload follows in pieces, straight from and into its buffers, since MPI counts are ints.

#include "backends/mpi/wire.hpp"

#include <algorithm>
#include <climits>
#include <cstring>

#include "backends/host_buffer.hpp"
#include "backends/mpi/check.hpp"

namespace goldshard::mpi {
namespace {

constexpr int frame_tag = 0;
constexpr int piece_tag = 1;
constexpr std::int64_t small_payload = 2048;
constexpr std::int64_t piece_bytes = 16 << 20;

struct Prefix {
  Frame::Kind kind;
  std::array<std::int64_t, 3> numbers;
  std::int64_t payload_bytes;
};
constexpr std::int64_t prefix_bytes = sizeof(Prefix);

std::int64_t inline_bytes(const Prefix& prefix) {
  return prefix.payload_bytes <= small_payload ? prefix.payload_bytes : 0;
}

}  // namespace

void Wire::start_sending(const Buffer& buffer, std::int64_t offset, std::int64_t count, int peer,
                         int tag) {
  Sending& sending = outgoing_.emplace_back(Sending{MPI_REQUEST_NULL, buffer});
  check(MPI_Isend(buffer.data.get() + offset, static_cast<int>(count), MPI_BYTE, peer, tag, comm_,
                  &sending.request),
        "MPI_Isend");
}

void Wire::send(const Frame& frame) {
  const auto& [peer, header, payload] = frame.message;
  const Prefix prefix{frame.kind, frame.numbers, payload.size};
  const std::int64_t header_offset = prefix_bytes + inline_bytes(prefix);
  if (std::ssize(header) > INT_MAX - header_offset) throw CommError("a header exceeds 2 GiB");

  const HostBuffer first(header_offset + std::ssize(header));
  std::memcpy(first.data, &prefix, prefix_bytes);
  std::copy_n(payload.data.get(), inline_bytes(prefix), first.data + prefix_bytes);
  std::memcpy(first.data + header_offset, header.data(), header.size());
  start_sending(first.buffer, 0, first.buffer.size, peer, frame_tag);

  for (std::int64_t done = inline_bytes(prefix); done < payload.size; done += piece_bytes) {
    start_sending(payload, done, std::min(piece_bytes, payload.size - done), peer, piece_tag);
  }
}

bool Wire::all_sent() {
  while (!outgoing_.empty()) {
    int done = 0;
    check(MPI_Test(&outgoing_.back().request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done == 0) return false;
    outgoing_.pop_back();
  }
  return true;
}

Wire::Receiving Wire::open(const Buffer& first_part, int peer) {
  const std::byte* bytes = first_part.data.get();
  Prefix prefix{};
  std::memcpy(&prefix, bytes, prefix_bytes);
  const std::int64_t header_offset = prefix_bytes + inline_bytes(prefix);

  Receiving receiving{{prefix.kind, prefix.numbers, {.peer = peer}}, {}};
  Message& message = receiving.frame.message;
  message.header.assign(reinterpret_cast<const char*>(bytes + header_offset),
                        first_part.size - header_offset);
  if (prefix.payload_bytes <= small_payload) {
    message.payload = {{first_part.data, bytes + prefix_bytes}, prefix.payload_bytes};
    return receiving;
  }
  const HostBuffer payload(prefix.payload_bytes);
  message.payload = payload.buffer;
  for (std::int64_t done = 0; done < prefix.payload_bytes; done += piece_bytes) {
    const int count = static_cast<int>(std::min(piece_bytes, prefix.payload_bytes - done));
    check(MPI_Irecv(payload.data + done, count, MPI_BYTE, peer, piece_tag, comm_,
                    &receiving.requests.emplace_back()),
          "MPI_Irecv");
  }
  return receiving;
}

std::optional<Frame> Wire::take_complete() {
  if (incomplete_ == 0) return std::nullopt;
  for (std::deque<Receiving>& queue : incoming_) {
    if (queue.empty()) continue;
    std::vector<MPI_Request>& requests = queue.front().requests;
    int done = 0;
    check(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
    if (done == 0) continue;
    Frame frame = std::move(queue.front().frame);
    queue.pop_front();
    --incomplete_;
    return frame;
  }
  return std::nullopt;
}

std::optional<Frame> Wire::receive() {
  int found = 0;
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status{};
  check(MPI_Improbe(MPI_ANY_SOURCE, frame_tag, comm_, &found, &handle, &status), "MPI_Improbe");
  if (found != 0) {
    int count = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &count), "MPI_Get_count");
    const HostBuffer first(count);
    check(MPI_Mrecv(first.data, count, MPI_BYTE, &handle, MPI_STATUS_IGNORE), "MPI_Mrecv");
    incoming_[status.MPI_SOURCE].push_back(open(first.buffer, status.MPI_SOURCE));
    ++incomplete_;
  }
  return take_complete();
}

}  // namespace goldshard::mpi
