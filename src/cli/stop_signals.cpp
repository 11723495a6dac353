#include "cli/stop_signals.hpp"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <initializer_list>

#include "io/cleanup.hpp"

namespace goldshard::cli {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<std::int64_t> first_request_ms = -1;  // NOLINT(*-avoid-non-const-global-variables)

void note_request(int number) {
  timespec now = {};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  const std::int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  std::int64_t earlier = -1;
  if (first_request_ms.compare_exchange_strong(earlier, now_ms)) return;
  // One key press can arrive twice: from the terminal, and from a launcher that passes it on.
  if (number == SIGINT && now_ms - earlier >= 1000) clean_up_and_end(SIGINT);
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = note_request;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) ::sigaction(number, &action, nullptr);
}

bool stop_was_requested() {
  return first_request_ms >= 0;
}

}  // namespace goldshard::cli
