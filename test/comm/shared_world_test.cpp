#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include <goldshard/tensor/random.hpp>
#include <goldshard/testing/conformance.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "comm/pending_call.hpp"

namespace goldshard {
namespace {

// Runs `rank` on a thread for each rank of a shared world, and returns what each threw.
std::vector<std::string> errors_of(int ranks, const std::function<void(SharedBackend&)>& rank) {
  const auto world = map_shared_world(ranks);
  std::vector<std::string> errors(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int i = 0; i < ranks; ++i) {
    threads.emplace_back([&, i] {
      SharedBackend backend(world, i, std::chrono::minutes(1));
      try {
        rank(backend);
      } catch (const Error& error) {
        errors[i] = error.what();
      }
      (void)backend.finish();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

PendingCall begun(SharedBackend& backend, const std::string& channel, const Tensor& x,
                  const std::string& arguments = "f32") {
  const std::string line = "model.py:" + std::to_string(backend.rank());
  PendingCall call{channel, "world", {0, 1}, 1, "all_reduce", arguments, line};
  call.begin(backend, {x, x});
  return call;
}

// It comes first, since a process that has threads cannot safely fork.
TEST_CASE("shared memory conforms between processes") {
  constexpr int ranks = 3;
  // Each check makes a world of its own, and all must be there before the fork.
  std::vector<std::shared_ptr<SharedWorld>> worlds(24);
  for (auto& world : worlds) world = map_shared_world(ranks);
  std::vector<pid_t> children;
  for (int rank = 0; rank < ranks; ++rank) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    std::size_t used = 0;
    const auto connect = [&](const WorldOptions& options) {
      Backends backends;
      backends.push_back(std::make_unique<SharedBackend>(worlds.at(used++), rank, options.timeout));
      return backends;
    };
    _exit(check_backend(ranks, {.backend = "forked", .connect = connect}) ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
}

TEST_CASE("shared memory conforms between threads") {
  for (const int ranks : {2, 5}) CHECK(check_backend(ranks, {.backend = "shared-memory"}));
  CHECK_THROWS_WITH_AS((void)map_shared_world(65), doctest::Contains("1 to 64 ranks"), InputError);
}

TEST_CASE("pending calls may begin and end in any order, however long they are") {
  const auto value = [](int rank, int call) {
    return normal({700'000}, {.seed = static_cast<std::uint64_t>(2 * rank + call)});
  };
  const auto errors = errors_of(2, [&](SharedBackend& backend) {
    const int rank = backend.rank();
    std::vector<PendingCall> calls(2);
    for (const int i : {rank, 1 - rank})
      calls[i] = begun(backend, std::to_string(i), value(rank, i));
    for (const int i : {1 - rank, rank}) {
      const std::vector<Tensor> all = calls[i].wait(backend);
      if (!same_bits(all[0], value(0, i)) || !same_bits(all[1], value(1, i))) throw Error("wrong");
    }
  });
  CHECK(errors == std::vector<std::string>(2));
}

TEST_CASE("pending calls that differ or never meet are named with their lines") {
  const Tensor x = normal({3}, {.seed = 1});
  CHECK(
      errors_of(2,
                [&](SharedBackend& backend) {
                  (void)begun(backend, "0", x, backend.rank() == 0 ? "f32" : "bf16").wait(backend);
                })[1] ==
      "all_reduce, call 1 of group \"world\": rank 0 passed f32 at model.py:0; but "
      "rank 1 passed bf16 at model.py:1");
  const std::string stuck = errors_of(2, [&](SharedBackend& backend) {
    (void)begun(backend, std::to_string(backend.rank()), x).wait(backend);
  })[0];
  CHECK(stuck.find("rank 0 waits for rank 1 in all_reduce(f32) at model.py:0") != stuck.npos);
  CHECK(stuck.find("rank 1 waits for rank 0 in all_reduce(f32) at model.py:1") != stuck.npos);
}

}  // namespace
}  // namespace goldshard
