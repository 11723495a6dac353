// One process for each rank. A process that fails or finishes tells all the others, behind its
// last message, so they never wait for it in vain. One that is killed cannot, and then the
// launcher ends the job.
//
// Cycles of waits are found by chasing edges (Chandy, Misra and Haas 1983). A rank that has waited
// a while sends a probe to those that it waits for. One that is itself waiting, and still owes the
// message, passes the probe on. If it comes home during the same wait, nobody on its way can move.

#include <algorithm>
#include <memory>
#include <utility>

#include <goldshard/comm/plugin.hpp>

#include "backends/mpi/check.hpp"
#include "backends/mpi/session.hpp"
#include "backends/mpi/vendor.hpp"
#include "backends/mpi/wire.hpp"
#include "backends/patience.hpp"
#include "comm/stalls.hpp"

namespace goldshard::mpi {
namespace {

using namespace std::chrono_literals;

constexpr auto probe_after = 100ms;

class MpiBackend final : public Backend {
 public:
  explicit MpiBackend(const WorldOptions& options)
      : timeout_(options.timeout),
        comm_(open_world(options)),
        wire_(std::make_unique<Wire>(comm_, options.size)),
        vendor_(comm_),
        peers_(options.size) {
    check(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
  }
  ~MpiBackend() override { close_world(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(peers_.size()); }

  void exchange(std::vector<Message>& messages, const DescribeCall& describe) override {
    if (messages.empty()) read_wire(nullptr);
    if (failure_) throw CommError(failure_->message);
    for (Message& message : messages) {
      ++peers_[message.peer].sent;
      wire_->send({.message = {message.peer, std::move(message.header), message.payload}});
    }
    await({messages, describe, ++waits_});
    for (Message& message : messages) {
      std::deque<Message>& inbox = peers_[message.peer].inbox;
      message = std::move(inbox.front());
      inbox.pop_front();
    }
  }

  void abort(const Failure& failure) override {
    if (failure_ || has_finished_) return;
    failure_ = failure;
    tell_all({Frame::Kind::failed, {failure.rank, failure.bad_input}, {0, failure.message}});
  }

  std::optional<Failure> finish() override {
    tell_all({.kind = Frame::Kind::finished});
    has_finished_ = true;
    peers_[rank_].finished = true;
    // Waiting here is no sign of trouble, however long the others work.
    for (const Patience patience; !failure_ && !all_finished(); patience.pause())
      read_wire(nullptr);
    for (const Patience patience; !all_finished(); read_wire(nullptr)) {
      if (patience.pause() < grace) continue;  // For the others to hear of the failure.
      mark_lost();
      // NOLINTNEXTLINE(bugprone-unused-return-value): MPI may still touch the wire's buffers.
      (void)wire_.release();
      return failure_;
    }
    vendor_.close();
    MPI_Comm_free(&comm_);
    return failure_;
  }

  std::optional<Buffer> vendor_reduce(const VendorCall& call, const Buffer& input,
                                      const DescribeCall& /*describe*/) override {
    return vendor_.reduce(call, input);
  }

 private:
  struct Peer {
    std::deque<Message> inbox;
    std::int64_t sent = 0;         // Messages to it so far.
    std::int64_t last_probe = -1;  // The latest of its waits whose probe has been passed on.
    bool finished = false;
  };

  struct Wait {
    const std::vector<Message>& messages;
    const DescribeCall& describe;
    std::int64_t number;
  };

  [[nodiscard]] std::vector<int> missing(const Wait& wait) const {
    std::vector<int> peers;
    for (const Message& message : wait.messages) {
      if (peers_[message.peer].inbox.empty()) peers.push_back(message.peer);
    }
    return peers;
  }

  bool all_finished() {
    const auto finished = [](const Peer& peer) { return peer.finished; };
    return wire_->all_sent() && std::all_of(peers_.begin(), peers_.end(), finished);
  }

  void await(const Wait& wait) {
    bool probed = false;
    for (const Patience patience;; read_wire(&wait)) {
      const std::vector<int> peers = missing(wait);
      // MPI moves data only inside its calls, so leaving a send behind would stall the peer.
      if (peers.empty() && (failure_ || wire_->all_sent())) return;
      for (const int peer : peers) {
        if (peers_[peer].finished) abort({rank_, peer_finished(rank_, peer, wait.describe())});
      }
      const auto waited = patience.pause();
      if (waited > timeout_) abort({rank_, why_late(wait, peers)});
      if (failure_) throw CommError(failure_->message);
      if (waited > probe_after && !std::exchange(probed, true)) {
        send_probes(wait, rank_, wait.number, "");
      }
    }
  }

  [[nodiscard]] std::string why_late(const Wait& wait, std::vector<int> peers) const {
    if (peers.empty()) {  // One of them is not taking its message.
      for (const Message& message : wait.messages) peers.push_back(message.peer);
    }
    return timed_out(rank_, peers, wait.describe(), timeout_);
  }

  // `wait` is null unless this rank is blocked in an exchange.
  void read_wire(const Wait* wait) {
    std::optional<Frame> frame = wire_->receive();
    if (!frame) return;
    Peer& peer = peers_[frame->message.peer];
    switch (frame->kind) {
      case Frame::Kind::message:
        peer.inbox.push_back(std::move(frame->message));
        break;
      case Frame::Kind::failed:
        if (failure_) break;
        failure_ = {static_cast<int>(frame->numbers[0]), frame->message.header,
                    frame->numbers[1] != 0};
        break;
      case Frame::Kind::finished:
        peer.finished = true;
        break;
      case Frame::Kind::probe:
        if (wait != nullptr) chase(*frame, *wait);
    }
  }

  // A probe holds its first sender, that rank's wait, and the number of the message that is owed.
  void send_probes(const Wait& wait, int origin, std::int64_t origin_wait,
                   const std::string& links) {
    for (const int peer : missing(wait)) {
      wire_->send({Frame::Kind::probe,
                   {origin, origin_wait, peers_[peer].sent},
                   {peer, links + waits_for(rank_, peer, wait.describe())}});
    }
  }

  void chase(const Frame& probe, const Wait& wait) {
    const auto [origin, origin_wait, owed] = probe.numbers;
    if (peers_[probe.message.peer].sent >= owed) return;
    if (origin == rank_) {
      if (origin_wait == wait.number) abort({rank_, deadlock(probe.message.header)});
    } else if (peers_[origin].last_probe < origin_wait) {
      peers_[origin].last_probe = origin_wait;
      send_probes(wait, static_cast<int>(origin), origin_wait, probe.message.header);
    }
  }

  void tell_all(Frame notice) {
    for (int peer = 0; peer < size(); ++peer) {
      notice.message.peer = peer;
      if (peer != rank_) wire_->send(notice);
    }
  }

  std::chrono::milliseconds timeout_;
  MPI_Comm comm_;
  std::unique_ptr<Wire> wire_;
  Vendor vendor_;
  std::vector<Peer> peers_;
  int rank_ = 0;
  std::int64_t waits_ = 0;
  bool has_finished_ = false;
  std::optional<Failure> failure_;
};

}  // namespace
}  // namespace goldshard::mpi

int goldshard_plugin_version() {
  return goldshard::plugin_version;
}

void goldshard_plugin_connect(const goldshard::WorldOptions& options,
                              const goldshard::Connect& /*connect_host*/,
                              goldshard::Backends& backends) {
  backends.push_back(std::make_unique<goldshard::mpi::MpiBackend>(options));
}
