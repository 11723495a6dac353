#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <goldshard/comm/backend.hpp>
#include <goldshard/comm/group.hpp>

namespace goldshard {

struct RunOptions {
  /// "threads", "shared-memory", a plug-in's name ("mpi", "nccl", "mpi+nccl"), or its path.
  std::string backend = "threads";
  /// Makes the world instead of `backend`: for a `Backend` of your own.
  Connect connect = {};
  Reduction reduction = Reduction::exact;
  /// How long a rank waits for a peer that has neither failed nor finished.
  std::chrono::milliseconds timeout = WorldOptions{}.timeout;
  /// Hears of this process's first failure at once, on the failing thread, and must not throw.
  /// Threads cannot be stopped, so `run_ranks` itself throws only once a stuck rank has come back.
  std::function<void(const Failure&)> on_failure = {};
  /// Also throws where a graph is right only to rounding; see "Your own graphs" in
  /// docs/numerics.md. It changes no result.
  bool strict = false;
};

namespace detail {
/// Tells `prepare` how many ranks live in this process, and runs `body` for each with its index.
void run_ranks(int ranks, const RunOptions& options,
               const std::function<void(std::size_t)>& prepare,
               const std::function<void(const Group&, std::size_t)>& body);
}  // namespace detail

/// Calls `fn(world)` on each of `ranks` ranks, which share `op_threads()` among them.
///
/// Returns what the ranks in this process returned, in rank order: all of them with threads, and
/// one under MPI. If a rank throws, the others are woken and joined, and the first exception is
/// rethrown as it was. Other processes throw its message, as an InputError or a CommError.
///
/// Under MPI:
/// - goldshard talks on a copy of MPI_COMM_WORLD. A program that has started MPI keeps its messages
///   and its error handler, and finalizes MPI itself. Otherwise goldshard starts and ends MPI, and
///   ignores SIGPIPE unless there is a handler.
/// - Tensors travel in pieces, so MPI's 32-bit counts limit only `Algorithm::vendor`, which also
///   has no average and no types under 32 bits.
/// - A deadlock takes about 0.1 s to find. When a rank throws, the others get 20 s to reach their
///   next call and hear of it, and then the job ends without them.
/// - Processes wait for each other before each run and at their exit, for the longest time-out so
///   far and at least 20 s.
///
/// Under NCCL, which is there to check answers and not to be fast:
/// - Each rank gets a GPU of its own among those that it sees, in order. GPUs are told apart by
///   UUID, so each process may see a different device 0.
/// - Payloads are staged through device memory. Headers and failures travel on the host, so a
///   mismatched call never reaches the GPU. After a failure, all ranks abort their communicators
///   together, which may take 20 s.
/// - A `send_receive` with two different peers is reported as a deadlock if the source sends only
///   after the destination has received.
template <class Fn>
auto run_ranks(int ranks, Fn&& fn, const RunOptions& options = {}) {
  using Result = std::decay_t<std::invoke_result_t<Fn&, const Group&>>;
  if constexpr (std::is_void_v<Result>) {
    detail::run_ranks(
        ranks, options, [](std::size_t) {}, [&](const Group& world, std::size_t) { fn(world); });
  } else {
    std::vector<std::optional<Result>> slots;
    detail::run_ranks(
        ranks, options, [&](std::size_t count) { slots.resize(count); },
        [&](const Group& world, std::size_t index) { slots[index].emplace(fn(world)); });
    std::vector<Result> results;
    results.reserve(slots.size());
    for (std::optional<Result>& slot : slots) results.push_back(std::move(slot).value());
    return results;
  }
}

}  // namespace goldshard
