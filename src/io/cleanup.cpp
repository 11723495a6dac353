#include "io/cleanup.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <list>
#include <system_error>
#include <thread>
#include <utility>

// A signal handler may not take a lock or walk a folder, so it wakes a thread through a pipe.
namespace goldshard {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<int> pipe_to_thread = -1;             // NOLINT(*-avoid-non-const-global-variables)
std::atomic<std::int64_t> first_request_ms = -1;  // NOLINT(*-avoid-non-const-global-variables)

struct Pending {
  std::recursive_mutex mutex;
  std::list<const std::function<void()>*> actions;  // Latest first.
};

Pending& pending() {
  static auto* const instance = new Pending;  // Never destroyed: the thread outlives main.
  return *instance;
}

void end_by(int number) {
  std::signal(number, SIG_DFL);
  std::raise(number);
}

// Has every `Cleanup` run, and then the process end by signal `number`.
void clean_up_and_end(int number) {
  const auto byte = static_cast<char>(number);
  if (::write(pipe_to_thread, &byte, 1) != 1) end_by(number);  // Nothing was ever staged.
}

void note_request(int number) {
  timespec now = {};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  const std::int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  std::int64_t earlier = -1;
  if (first_request_ms.compare_exchange_strong(earlier, now_ms)) return;
  // One key press can arrive twice: from the terminal, and from a launcher that passes it on.
  if (number == SIGINT && now_ms - earlier >= 1000) clean_up_and_end(SIGINT);
}

void await_signal(int pipe) {
  char number = 0;
  while (::read(pipe, &number, 1) != 1) continue;
  pending().mutex.lock();  // For good, so that no other thread makes or commits anything more.
  for (const auto* action : pending().actions) (*action)();
  end_by(number);
  ::_exit(128 + number);  // A container's first process survives its own signals.
}

void watch_signals() {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  for (int& end : ends) ::close(std::exchange(end, ::fcntl(end, F_DUPFD_CLOEXEC, 3)));
  std::thread(await_signal, ends[0]).detach();
  pipe_to_thread = ends[1];
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action = {};
    if (::sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = clean_up_and_end;
    action.sa_flags = SA_RESTART;
    ::sigaction(number, &action, nullptr);
  }
}

}  // namespace

Cleanup::Cleanup(std::function<void()> action) : action_(std::move(action)) {
  const auto deferred = defer_signals();
  pending().actions.push_front(&action_);
}

Cleanup::~Cleanup() {
  const std::lock_guard deferred(pending().mutex);
  action_();
  pending().actions.remove(&action_);
}

std::unique_lock<std::recursive_mutex> defer_signals() {
  std::unique_lock lock(pending().mutex);
  if (pipe_to_thread < 0) watch_signals();
  return lock;
}

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = note_request;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) ::sigaction(number, &action, nullptr);
}

bool stop_was_requested() {
  return first_request_ms >= 0;
}

}  // namespace goldshard
