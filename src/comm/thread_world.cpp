// Ranks as threads. Each ordered pair of ranks has a mailbox, which needs no lock. A rank that does
// not find its mail soon goes to sleep, and only then takes the world's mutex: the sleepers and the
// mail that they lack form a graph of who waits for whom, in which a cycle is a deadlock.

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include <goldshard/comm/backend.hpp>
#include <goldshard/core/threads.hpp>

#include "comm/stalls.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

constexpr int max_thread_ranks = 1024;

using Clock = std::chrono::steady_clock;

// Two slots are enough: a sender cannot finish its next exchange before the receiver has joined it.
struct alignas(64) Mailbox {
  std::atomic<std::uint64_t> posted = 0;
  std::array<Message, 2> slots;
};

struct alignas(64) RankState {
  std::atomic<int> wake_for = -1;    // The peer whose mail should end this rank's sleep.
  std::vector<std::uint64_t> taken;  // How many messages it has had from each peer.

  // The rest is guarded by the world's mutex.
  const std::vector<Message>* asleep_on = nullptr;
  const DescribeCall* describe = nullptr;
  bool finished = false;
  std::condition_variable woken;
};

class World {
 public:
  explicit World(const WorldOptions& options)
      : size_(options.size),
        timeout_(options.timeout),
        has_spare_cores_(size_ <= op_threads()),
        mailboxes_(static_cast<std::size_t>(size_) * size_),
        ranks_(size_) {
    for (RankState& state : ranks_) state.taken.resize(size_);
  }

  [[nodiscard]] int size() const { return size_; }

  void exchange(int rank, std::vector<Message>& messages, const DescribeCall& describe) {
    if (failed_) throw CommError(failure_.message);
    for (Message& message : messages) post(rank, message);
    if (!poll(rank, messages)) sleep(rank, messages, describe);
    for (Message& message : messages) {
      const int peer = message.peer;
      message = std::move(mailbox(peer, rank).slots[ranks_[rank].taken[peer]++ % 2]);
    }
  }

  void abort(const Failure& failure) {
    const std::lock_guard lock(mutex_);
    fail(failure);
  }

  std::optional<Failure> finish(int rank) {
    const std::lock_guard lock(mutex_);
    ranks_[rank].finished = true;
    for (int other = 0; other < size_; ++other) {
      if (ranks_[other].asleep_on != nullptr && !has_mail(other, rank)) {
        ranks_[other].woken.notify_one();
      }
    }
    return failed_ ? std::optional(failure_) : std::nullopt;
  }

 private:
  Mailbox& mailbox(int from, int to) {
    return mailboxes_[static_cast<std::size_t>(to) * size_ + from];
  }

  bool has_mail(int rank, int peer) {
    return mailbox(peer, rank).posted > ranks_[rank].taken[peer];
  }

  std::vector<int> missing(int rank, const std::vector<Message>& messages) {
    std::vector<int> peers;
    for (const Message& message : messages) {
      if (!has_mail(rank, message.peer)) peers.push_back(message.peer);
    }
    return peers;
  }

  void post(int rank, Message& message) {
    Mailbox& box = mailbox(rank, message.peer);
    const std::uint64_t count = ranks_[rank].taken[message.peer];
    box.slots[count % 2] = {rank, std::move(message.header), std::move(message.payload)};
    box.posted = count + 1;
    RankState& peer = ranks_[message.peer];
    if (peer.wake_for != rank) return;
    { const std::lock_guard wait_until_it_sleeps(mutex_); }
    peer.woken.notify_one();
  }

  // Sleeping and waking cost more than a short wait. It spins only if there is a core for each
  // rank, and in a crowd it is skipped, since waiting ranks would starve the working ones.
  bool poll(int rank, const std::vector<Message>& messages) {
    constexpr int crowd = 16;
    constexpr std::chrono::microseconds patience(50);
    std::optional<Clock::time_point> deadline;
    for (const Message& message : messages) {
      for (int tries = 1; !has_mail(rank, message.peer); ++tries) {
        if (size_ > crowd) return false;
        if (has_spare_cores_ && tries % 4096 != 0) continue;
        if (!deadline) deadline = Clock::now() + patience;
        if (Clock::now() > *deadline) return false;
        std::this_thread::yield();  // The peer may be waiting for this very core.
      }
    }
    return true;
  }

  void sleep(int rank, const std::vector<Message>& messages, const DescribeCall& describe) {
    const Clock::time_point deadline = Clock::now() + timeout_;
    RankState& state = ranks_[rank];
    std::unique_lock lock(mutex_);
    state.asleep_on = &messages;
    state.describe = &describe;
    std::vector<int> peers;
    while (!(peers = missing(rank, messages)).empty() && !failed_) {
      if (std::string reason = why_hopeless(rank, peers, deadline); !reason.empty()) {
        fail({.rank = rank, .message = std::move(reason)});
        break;
      }
      state.wake_for = peers.back();
      if (!has_mail(rank, peers.back())) state.woken.wait_until(lock, deadline);
    }
    state.wake_for = -1;
    state.asleep_on = nullptr;
    if (!peers.empty()) throw CommError(failure_.message);
  }

  // Empty while the mail of `peers` may still come.
  std::string why_hopeless(int rank, const std::vector<int>& peers, Clock::time_point deadline) {
    const DescribeCall& describe = *ranks_[rank].describe;
    for (const int peer : peers) {
      if (ranks_[peer].finished) return peer_finished(rank, peer, describe());
    }
    if (const std::vector<int> cycle = cycle_through(rank); !cycle.empty()) {
      std::string links;
      for (std::size_t i = 0; i < cycle.size(); ++i) {
        links += waits_for(cycle[i], cycle[(i + 1) % cycle.size()], (*ranks_[cycle[i]].describe)());
      }
      return deadlock(links);
    }
    if (Clock::now() < deadline) return {};
    std::string message = timed_out(rank, peers, describe(), timeout_);
    for (const int peer : peers) {  // The peer may only be the next victim.
      if (ranks_[peer].asleep_on == nullptr) continue;
      for (const int next : missing(peer, *ranks_[peer].asleep_on)) {
        message += waits_for(peer, next, (*ranks_[peer].describe)());
      }
    }
    return message;
  }

  // A shortest chain of sleepers that leads from `rank` back to it, starting at its lowest rank.
  std::vector<int> cycle_through(int rank) {
    std::vector<int> awaited_by(size_, -1);
    std::vector<int> queue{rank};
    for (std::size_t i = 0; i < queue.size() && awaited_by[rank] < 0; ++i) {
      const int waiter = queue[i];
      for (const int peer : missing(waiter, *ranks_[waiter].asleep_on)) {
        if (awaited_by[peer] >= 0 || ranks_[peer].asleep_on == nullptr) continue;
        awaited_by[peer] = waiter;
        queue.push_back(peer);
      }
    }
    if (awaited_by[rank] < 0) return {};
    std::vector<int> cycle{rank};
    while (awaited_by[cycle.back()] != rank) cycle.push_back(awaited_by[cycle.back()]);
    std::reverse(cycle.begin(), cycle.end());
    std::rotate(cycle.begin(), std::min_element(cycle.begin(), cycle.end()), cycle.end());
    return cycle;
  }

  void fail(const Failure& failure) {
    if (failed_) return;
    failure_ = failure;
    failed_ = true;
    for (RankState& state : ranks_) state.woken.notify_one();
  }

  const int size_;
  const std::chrono::milliseconds timeout_;
  const bool has_spare_cores_;
  std::vector<Mailbox> mailboxes_;
  std::vector<RankState> ranks_;
  std::mutex mutex_;
  std::atomic<bool> failed_ = false;
  Failure failure_;  // Written once, before `failed_`.
};

class ThreadBackend final : public Backend {
 public:
  ThreadBackend(std::shared_ptr<World> world, int rank) : world_(std::move(world)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return world_->size(); }
  void exchange(std::vector<Message>& messages, const DescribeCall& describe) override {
    world_->exchange(rank_, messages, describe);
  }
  void abort(const Failure& failure) override { world_->abort(failure); }
  std::optional<Failure> finish() override { return world_->finish(rank_); }

 private:
  std::shared_ptr<World> world_;
  int rank_;
};

}  // namespace

Backends connect_threads(const WorldOptions& options) {
  if (options.size < 1 || options.size > max_thread_ranks) {
    refuse("a world of threads has 1 to ", max_thread_ranks, " ranks, not ", options.size,
           "; for more, use the mpi backend");
  }
  const auto world = std::make_shared<World>(options);
  Backends backends;
  for (int rank = 0; rank < options.size; ++rank) {
    backends.push_back(std::make_unique<ThreadBackend>(world, rank));
  }
  return backends;
}

}  // namespace goldshard
