#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/core/threads.hpp>

#include "comm/communicator.hpp"
#include "comm/plugin_loader.hpp"
#include "core/ieee_mode.hpp"
#include "core/rank_mark.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

using Body = std::function<void(const Group&, std::size_t)>;

// Call this inside a catch block.
Failure current_failure(int rank) {
  const auto failed = [&](const char* what) { return text("rank ", rank, " failed: ", what); };
  try {
    throw;
  } catch (const InputError& error) {
    return {.rank = rank, .message = failed(error.what()), .bad_input = true};
  } catch (const std::exception& error) {
    return {.rank = rank, .message = failed(error.what())};
  } catch (...) {
    return {.rank = rank, .message = failed("it threw something that is not a std::exception")};
  }
}

// The ranks of one world that live in this process.
class LocalRanks {
 public:
  LocalRanks(Backends backends, const RunOptions& options, const Body& body)
      : backends_(std::move(backends)),
        outcomes_(backends_.size()),
        options_(options),
        body_(body),
        threads_each_(std::max(1, op_threads() / static_cast<int>(backends_.size()))) {}

  void run_here(std::size_t index) {
    const auto endpoint = std::make_shared<Endpoint>();
    endpoint->backend = backends_[index].get();
    guarded(index, [&] {
      const IeeeMode mode;
      const ScopedRank rank(world_number_, backends_[index]->rank(), options_.strict);
      const ScopedOpThreads share(threads_each_);
      body_(Communicator::world(endpoint, options_.reduction), index);
    });
    endpoint->backend = nullptr;
    guarded(index, [&] { outcomes_[index].first_failure = backends_[index]->finish(); });
  }

  void run_on_threads() {
    std::vector<std::thread> threads;
    threads.reserve(backends_.size());
    for (std::size_t index = 0; index < backends_.size(); ++index) {
      guarded(index, [&] {
        try {
          threads.emplace_back([this, index] { run_here(index); });
        } catch (const std::system_error& error) {
          throw Error(text("cannot start a thread for each of ", backends_.size(),
                           " ranks: ", error.what(), "; use fewer ranks, or raise ulimit -u"));
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  // The backend knows which failure came first; the other ranks' exceptions are echoes of it.
  void rethrow() const {
    for (const Outcome& outcome : outcomes_) {
      if (outcome.first_failure) rethrow(*outcome.first_failure);
    }
    for (const Outcome& outcome : outcomes_) {
      if (outcome.exception) std::rethrow_exception(outcome.exception);
    }
  }

 private:
  struct Outcome {
    std::exception_ptr exception;
    std::optional<Failure> first_failure;
  };

  void guarded(std::size_t index, const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      if (!outcomes_[index].exception) outcomes_[index].exception = std::current_exception();
      const Failure failure = current_failure(backends_[index]->rank());
      const bool is_first = !reported_.exchange(true);
      backends_[index]->abort(failure);
      if (is_first && options_.on_failure) options_.on_failure(failure);
    }
  }

  [[noreturn]] void rethrow(const Failure& failure) const {
    for (std::size_t index = 0; index < backends_.size(); ++index) {
      if (backends_[index]->rank() == failure.rank && outcomes_[index].exception) {
        std::rethrow_exception(outcomes_[index].exception);
      }
    }
    if (failure.bad_input) throw InputError(failure.message);
    throw CommError(failure.message);
  }

  Backends backends_;
  std::vector<Outcome> outcomes_;
  const RunOptions& options_;
  const Body& body_;
  int threads_each_;
  std::uint32_t world_number_ = new_world_number();
  std::atomic<bool> reported_ = false;
};

}  // namespace

void detail::run_ranks(int ranks, const RunOptions& options,
                       const std::function<void(std::size_t)>& prepare, const Body& body) {
  if (ranks < 1) refuse("run_ranks: the number of ranks must be at least 1, not ", ranks);
  if (options.timeout.count() < 1) {
    refuse("run_ranks: the time-out must be positive, not ", options.timeout.count(), " ms");
  }
  // A year is as good as for ever, and adding it to the clock cannot overflow.
  const WorldOptions world{
      ranks, std::min<std::chrono::milliseconds>(options.timeout, std::chrono::years(1))};
  Backends backends = (options.connect ? options.connect : find_backend(options.backend))(world);
  if (backends.empty()) refuse("run_ranks: the backend has no rank in this process");
  for (const auto& backend : backends) {
    if (!backend) refuse("run_ranks: the backend of a rank is null");
    if (backend->size() == ranks && backend->rank() >= 0 && backend->rank() < ranks) continue;
    refuse("run_ranks: asked for ", ranks, " ranks, but the backend made rank ", backend->rank(),
           " of ", backend->size());
  }
  prepare(backends.size());

  // A process that is one rank keeps it on the caller's thread, as MPI's thread levels may demand.
  const bool stays_here = backends.size() == 1 && options.backend != "threads";
  LocalRanks local(std::move(backends), options, body);
  if (stays_here) {
    local.run_here(0);
  } else {
    local.run_on_threads();
  }
  local.rethrow();
}

}  // namespace goldshard
