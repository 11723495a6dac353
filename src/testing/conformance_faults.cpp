// Programs with a fault, which every process must hear of.

#include <algorithm>
#include <thread>

#include <goldshard/comm/collectives.hpp>

#include "core/text.hpp"
#include "testing/conformance_checks.hpp"

namespace goldshard::conformance {
namespace {

using namespace std::chrono_literals;

template <class Expected>
std::string error_of(const std::function<void()>& program) {
  try {
    program();
  } catch (const Expected& error) {
    return error.what();
  }
  throw Error("the faulty program ran without an error");
}

bool mentions(const std::string& message, std::string_view words) {
  return message.find(words) != std::string::npos;
}

void expect_words(const std::string& message, std::string_view words) {
  if (mentions(message, words)) return;
  throw Error(text("expected an error with \"", words, "\", but got: ", message));
}

// A backend that misses a fault should fail its check in seconds.
RunOptions impatient(RunOptions options) {
  options.timeout = std::min<std::chrono::milliseconds>(options.timeout, 30s);
  return options;
}

}  // namespace

void mismatches_are_named(const Group& world) {
  if (world.size() == 1) return;
  const Tensor x = ones({world.is_main() ? 6 : 4});
  expect_words(error_of<CommError>([&] { (void)all_reduce(x, world); }), "rank 0 passed f32[6]");
  expect_words(
      error_of<CommError>([&] { world.is_main() ? barrier(world) : (void)all_gather(x, world); }),
      "rank 0 called barrier");
  barrier(world);  // The group is still in step.
}

void exceptions_reach_everyone(int ranks, const RunOptions& options) {
  const auto program = [](const Group& world) {
    barrier(world);
    if (world.rank() == world.size() - 1) throw InputError("a planted fault");
    (void)all_reduce(ones({100'000}), world);
  };
  expect_words(error_of<InputError>([&] { run_ranks(ranks, program, impatient(options)); }),
               "a planted fault");
}

void early_finish_is_reported(int ranks, const RunOptions& options) {
  const auto program = [](const Group& world) {
    for (int step = 0; step < (world.rank() == 1 ? 2 : 3); ++step) barrier(world);
  };
  expect_words(error_of<CommError>([&] { run_ranks(ranks, program, impatient(options)); }),
               "rank 1 has finished");
}

// A backend that cannot see cycles may leave them to the time-out.
void cycles_are_reported(int ranks, const RunOptions& options) {
  const auto program = [](const Group& world) {
    send(ones({1}), world, (world.rank() + 1) % world.size());
  };
  const std::string message =
      error_of<CommError>([&] { run_ranks(ranks, program, impatient(options)); });
  if (!mentions(message, "timed out")) expect_words(message, "rank 0 waits for rank 1 in send");
}

void stuck_ranks_time_out(int ranks, const RunOptions& options) {
  RunOptions hasty = options;
  hasty.timeout = 50ms;
  std::string message;
  // On a busy machine rank 1 may have finished before rank 0 has had the time to lose patience.
  for (const std::chrono::milliseconds delay : {300ms, 2000ms, 10000ms}) {
    const auto program = [&](const Group& world) {
      if (world.rank() == 0) (void)receive(world, 1);
      if (world.rank() == 1) std::this_thread::sleep_for(delay);
    };
    message = error_of<CommError>([&] { run_ranks(ranks, program, hasty); });
    if (!mentions(message, "has finished")) break;
  }
  expect_words(message, "timed out");
}

}  // namespace goldshard::conformance
