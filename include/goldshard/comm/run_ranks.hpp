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
