// Programs with a fault, which every process must hear of.

#include <algorithm>
#include <thread>
#include <utility>

#include <goldshard/comm/collectives.hpp>

#include "core/text.hpp"
#include "tensor/set_up.hpp"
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

struct Stall {
  /// Whether every rank got as far as the program. A start that is slow times out too.
  bool reached = true;
  std::string message;
};

// Runs a program whose waits cannot end. Every process gets the same answer.
Stall stall(int ranks, const RunOptions& options, std::chrono::milliseconds timeout,
            const std::function<void(const Group&)>& program) {
  RunOptions hasty = options;
  hasty.timeout = timeout;
  std::vector<std::string> reached(ranks, "no");
  const auto once_started = [&](const Group& world) {
    barrier(world);
    reached[world.rank()] = "yes";
    program(world);
  };
  const std::string message = error_of<CommError>([&] { run_ranks(ranks, once_started, hasty); });
  const auto agree = [&](const Group& world) {
    const auto answers = all_gather_list(reached[world.rank()], world, "reached");
    return Stall{std::count(answers.begin(), answers.end(), "no") == 0,
                 all_gather_list(message, world, "error").front()};
  };
  return run_ranks(ranks, agree, options).front();
}

void expect_words(const Stall& stall, std::string_view words) {
  if (!stall.reached) throw Error("the run failed before the planted wait: " + stall.message);
  expect_words(stall.message, words);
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
  const Stall cycle = stall(ranks, options, impatient(options).timeout, program);
  expect_words(cycle, mentions(cycle.message, "timed out") ? "timed out"
                                                           : "rank 0 waits for rank 1 in send");
}

void stuck_ranks_time_out(int ranks, const RunOptions& options) {
  using Attempt = std::pair<std::chrono::milliseconds, std::chrono::milliseconds>;
  Stall stuck;
  // A backend may need longer to start. And on a busy machine rank 1 may have finished before rank
  // 0 has had the time to lose patience.
  for (const auto& [timeout, delay] : {Attempt{50ms, 300ms}, {500ms, 2s}, {5s, 10s}, {30s, 40s}}) {
    stuck = stall(ranks, options, timeout, [delay = delay](const Group& world) {
      if (world.rank() == 0) (void)receive(world, 1);
      if (world.rank() == 1) std::this_thread::sleep_for(delay);
    });
    if (stuck.reached && !mentions(stuck.message, "has finished")) break;
  }
  expect_words(stuck, "timed out");
}

}  // namespace goldshard::conformance
