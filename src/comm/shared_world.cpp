// Ranks as processes. Each ordered pair has a ring of bytes, and a rank that waits for anything
// serves all of its rings, so no message is too long. There is no lock that a killed rank could
// hold.
//
// A counter rises whenever bytes move. A rank that can do nothing publishes the count that it read
// before it tried. Once all ranks have published the present count, none can ever move again.

#include "comm/shared_world.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <span>
#include <thread>

#include "comm/stalls.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {

class SharedWorld {
 public:
  static constexpr int most_ranks = 64;

  template <std::size_t Size>
  struct Words {
    std::array<char, Size> letters{};
    void set(const std::string& all) { letters.at(all.copy(letters.data(), Size - 1)) = '\0'; }
    [[nodiscard]] std::string get() const { return letters.data(); }
  };
  struct alignas(64) Rank {
    std::atomic<std::uint64_t> idle_at = 0;
    std::atomic<bool> finished = false;
    std::atomic<int> awaited = 0;
    Words<512> call;
  };
  struct Ring {
    alignas(64) std::atomic<std::uint64_t> written = 0;
    alignas(64) std::atomic<std::uint64_t> read = 0;
  };
  struct State {
    std::atomic<std::uint64_t> moves = 1;
    std::atomic<bool> failing = false, failed = false;  // Before and after the next three are set.
    int failed_rank = 0;
    bool bad_input = false;
    Words<1 << 15> message;
    std::array<Rank, most_ranks> ranks;
  };

  explicit SharedWorld(int ranks)
      : size_(ranks),
        capacity_(std::clamp((64 << 20) / (ranks * ranks), 1 << 16, 1 << 20) & ~63),
        length_(sizeof(State) + (sizeof(Ring) + capacity_) * ranks * ranks),
        memory_(mmap(nullptr, length_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) {
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
    new (memory_) State;
    for (int i = 0; i < ranks * ranks; ++i) new (ring(0, i)) Ring;
  }
  ~SharedWorld() { munmap(memory_, length_); }
  SharedWorld(const SharedWorld&) = delete;
  SharedWorld& operator=(const SharedWorld&) = delete;

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] State& state() const { return *static_cast<State*>(memory_); }

  // Both move as much as they can at once, and return how much that was.
  std::size_t write(int from, int to, std::span<std::byte> bytes) const {
    Ring* const at = ring(from, to);
    const std::size_t start = at->written % capacity_;
    const std::size_t room = capacity_ - (at->written - at->read);
    const std::size_t count = std::min({bytes.size(), room, capacity_ - start});
    std::memcpy(reinterpret_cast<std::byte*>(at + 1) + start, bytes.data(), count);
    at->written += count;
    return count;
  }
  std::size_t read(int from, int to, std::span<std::byte> bytes) const {
    Ring* const at = ring(from, to);
    const std::size_t start = at->read % capacity_;
    const std::size_t held = at->written - at->read;
    const std::size_t count = std::min({bytes.size(), held, capacity_ - start});
    std::memcpy(bytes.data(), reinterpret_cast<std::byte*>(at + 1) + start, count);
    at->read += count;
    return count;
  }

  // Empty while some rank may still move.
  [[nodiscard]] std::string why_stuck(std::uint64_t moves) const {
    const std::span ranks(state().ranks.data(), size_);
    if (std::any_of(ranks.begin(), ranks.end(), [=](const Rank& x) { return x.idle_at != moves; }))
      return {};
    std::string ended;
    std::string links;
    for (int rank = 0; rank < size_; ++rank) {
      const Rank& own = ranks[rank];
      if (own.finished) continue;
      if (ended.empty() && ranks[own.awaited].finished) {
        ended = peer_finished(rank, own.awaited, own.call.get());
      } else {
        links += waits_for(rank, own.awaited, own.call.get());
      }
    }
    return ended.empty() ? deadlock(links) : ended + links;
  }

 private:
  // Its bytes follow it.
  [[nodiscard]] Ring* ring(int from, int to) const {
    const std::size_t before = (sizeof(Ring) + capacity_) * (from * size_ + to);
    return reinterpret_cast<Ring*>(static_cast<std::byte*>(memory_) + sizeof(State) + before);
  }

  int size_;
  std::size_t capacity_, length_;
  void* memory_;
};

namespace {

// What is left of the part of a parcel that is being moved. Empty at its end.
template <class Parcel>
std::span<std::byte> next_part(Parcel& parcel) {
  std::uint64_t skipped = parcel.done;
  for (const std::span<std::byte> part :
       {std::as_writable_bytes(std::span<std::uint64_t>(parcel.sizes)),
        std::as_writable_bytes(std::span(parcel.channel)),
        std::as_writable_bytes(std::span(parcel.header)),
        std::span(const_cast<std::byte*>(parcel.payload.data.get()), parcel.payload.size)}) {
    if (skipped < part.size()) return part.subspan(skipped);
    skipped -= part.size();
  }
  return {};
}

}  // namespace

std::shared_ptr<SharedWorld> map_shared_world(int ranks) {
  if (ranks < 1 || ranks > SharedWorld::most_ranks)
    refuse("a world in shared memory has 1 to ", SharedWorld::most_ranks, " ranks, not ", ranks);
  return std::make_shared<SharedWorld>(ranks);
}

SharedBackend::SharedBackend(std::shared_ptr<SharedWorld> world, int rank,
                             std::chrono::milliseconds timeout)
    : world_(std::move(world)), rank_(rank), timeout_(timeout), links_(world_->size()) {}

bool SharedBackend::push(int peer) {
  std::deque<Parcel>& leaving = links_[peer].leaving;
  bool has_moved = false;
  while (!leaving.empty()) {
    const std::size_t count = world_->write(rank_, peer, next_part(leaving.front()));
    if (count == 0) break;
    has_moved = true;
    leaving.front().done += count;
    if (next_part(leaving.front()).empty()) leaving.pop_front();
  }
  return has_moved;
}

bool SharedBackend::pull(int peer) {
  Parcel& parcel = links_[peer].arriving;
  bool has_moved = false;
  while (const std::size_t count = world_->read(peer, rank_, next_part(parcel))) {
    has_moved = true;
    parcel.done += count;
    if (parcel.done == sizeof(parcel.sizes)) {
      parcel.channel.resize(parcel.sizes[0]);
      parcel.header.resize(parcel.sizes[1]);
      const auto bytes = static_cast<std::int64_t>(parcel.sizes[2]);
      parcel.payload = unmetered(uninitialized({bytes}, DType::u8)).buffer();
    }
    if (!next_part(parcel).empty()) continue;
    links_[peer].arrived.emplace(parcel.channel, Message{peer, parcel.header, parcel.payload});
    parcel = {};
  }
  return has_moved;
}

// Until no rank is `awaited`, or the world has failed.
void SharedBackend::wait(const std::function<std::vector<int>()>& awaited,
                         const DescribeCall& describe) {
  using std::chrono::microseconds;
  const auto start = std::chrono::steady_clock::now();
  SharedWorld::State& state = world_->state();
  SharedWorld::Rank& own = state.ranks.at(rank_);
  for (int naps = 0;; ++naps) {
    const std::uint64_t moves = state.moves;
    bool has_moved = false;
    for (int peer = 0; peer < size(); ++peer) {
      has_moved |= push(peer);
      has_moved |= pull(peer);
    }
    if (has_moved) ++state.moves;
    const std::vector<int> peers = awaited();
    if (peers.empty() || state.failed) return;
    if (has_moved) {
      naps = 0;
      continue;
    }
    if (own.idle_at != moves) {
      own.awaited = peers[0];
      own.call.set(describe());
      own.idle_at = moves;
    }
    std::string reason = world_->why_stuck(moves);
    if (reason.empty() && !own.finished && std::chrono::steady_clock::now() - start > timeout_)
      reason = timed_out(rank_, peers, describe(), timeout_);
    if (!reason.empty()) abort({.rank = rank_, .message = reason});
    std::this_thread::sleep_for(microseconds(std::min(20 * naps, 2000)));
  }
}

void SharedBackend::post(const std::string& channel, const std::vector<Message>& messages) {
  for (const auto& [peer, header, payload] : messages) {
    const auto bytes = static_cast<std::uint64_t>(payload.size);
    links_[peer].leaving.push_back(
        {{channel.size(), header.size(), bytes}, channel, header, payload});
    if (push(peer)) ++world_->state().moves;
  }
}

void SharedBackend::take(const std::string& channel, std::vector<Message>& messages,
                         const DescribeCall& describe) {
  // It also waits until its own messages have left, since only it can move them.
  const auto awaited = [&] {
    std::vector<int> peers;
    for (const Message& message : messages) {
      const Link& link = links_[message.peer];
      if (!link.arrived.contains(channel) || !link.leaving.empty()) peers.push_back(message.peer);
    }
    return peers;
  };
  wait(awaited, describe);
  if (!awaited().empty()) throw CommError(world_->state().message.get());
  for (Message& message : messages) {
    auto& arrived = links_[message.peer].arrived;
    message = std::move(arrived.extract(arrived.lower_bound(channel)).mapped());
  }
}

void SharedBackend::exchange(std::vector<Message>& messages, const DescribeCall& describe) {
  if (world_->state().failed) throw CommError(world_->state().message.get());
  post({}, messages);
  take({}, messages, describe);
}

void SharedBackend::abort(const Failure& failure) {
  SharedWorld::State& state = world_->state();
  if (state.failing.exchange(true)) return;
  state.failed_rank = failure.rank;
  state.bad_input = failure.bad_input;
  state.message.set(failure.message);
  state.failed = true;
}

std::optional<Failure> SharedBackend::finish() {
  SharedWorld::State& state = world_->state();
  state.ranks.at(rank_).finished = true;
  ++state.moves;
  const auto unfinished = [&] {
    std::vector<int> peers;
    for (int peer = 0; peer < size(); ++peer) {
      if (!state.ranks.at(peer).finished) peers.push_back(peer);
    }
    return peers;
  };
  wait(unfinished, [] { return std::string(); });
  if (!state.failed) return std::nullopt;
  return Failure{state.failed_rank, state.message.get(), state.bad_input};
}

Backends connect_shared_memory(const WorldOptions& options) {
  const auto world = map_shared_world(options.size);
  Backends backends;
  for (int rank = 0; rank < options.size; ++rank)
    backends.push_back(std::make_unique<SharedBackend>(world, rank, options.timeout));
  return backends;
}

}  // namespace goldshard
