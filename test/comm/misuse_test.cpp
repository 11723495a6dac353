#include <future>
#include <stdexcept>

#include <goldshard/comm/observer.hpp>
#include <goldshard/core/threads.hpp>

#include "comm/support.hpp"

namespace goldshard {
namespace {

// Rank 0 runs `odd` and the others `usual`. All must get `message`, and then be able to go on.
void check_mismatch(int ranks, const std::function<void(const Group&)>& odd,
                    const std::function<void(const Group&)>& usual, const char* message) {
  run_ranks(ranks, [&](const Group& world) {
    CHECK_THROWS_WITH_AS((world.is_main() ? odd : usual)(world), Contains(message), CommError);
    CHECK(all_reduce(ones({}), world).item() == ranks);
  });
}

auto reducing(const Tensor& x, const AllReduceOptions& options = {}) {
  return [=](const Group& world) { (void)all_reduce(x, world, options); };
}

TEST_CASE("ranks that disagree about a collective all learn who passed what") {
  const Tensor x = ones({4});
  check_mismatch(
      3, reducing(ones({6})), reducing(x),
      "all_reduce, call 1 of group \"world\": rank 0 passed f32[6], sum; but ranks 1 and "
      "2 passed f32[4], sum");
  check_mismatch(7, reducing(ones({0})), reducing(x), "ranks 1 to 6 passed f32[4]");
  check_mismatch(3, reducing(ones({2, 2})), reducing(x), "rank 0 passed f32[2, 2]");
  check_mismatch(3, reducing(ones({4}, DType::i32)), reducing(x), "rank 0 passed i32[4]");
  check_mismatch(3, reducing(x, {.op = ReduceOp::max}), reducing(x), "passed f32[4], max;");
  check_mismatch(3, reducing(x, {.algorithm = Algorithm::ring}), reducing(x), "sum by ring;");
  check_mismatch(2, reducing(x, {.tag = "a"}), reducing(x, {.tag = "b"}), "tag \"a\"; but rank 1");
  check_mismatch(
      3, [&](const Group& world) { barrier(world); }, reducing(x),
      "rank 0 called barrier(); but ranks 1 and 2 called all_reduce(f32[4], sum)");
  check_mismatch(
      3, [&](const Group& world) { (void)Sum(x).partial_over(world).round(DType::f32); },
      reducing(x), "the terms of a Sum");

  const auto own_root = [&](const Group& world) { (void)broadcast(x, world, {world.rank()}); };
  check_mismatch(3, own_root, own_root, "root 1; and rank 2 passed f32[4], root 2");
  const auto ragged = [](const Group& world) {
    (void)gather_tensor(ones({world.rank(), world.rank() + 1}), world, 0);
  };
  check_mismatch(2, ragged, ragged, "rank 0 passed f32[*, 1]; but rank 1 passed f32[*, 2]");
  const auto lists = [&](const Group& world) {
    (void)sync_gradients(std::vector(world.rank(), x), world);
  };
  check_mismatch(2, lists, lists, "rank 0 passed 0 gradients");
}

TEST_CASE("a send that is not what the receiver expects fails on both") {
  const auto sender = [](const Group& world) { send(ones({3}), world, 1, {"a"}); };
  const auto receiver = [](const ReceiveOptions& options) {
    return [=](const Group& world) { (void)receive(world, 0, options); };
  };
  check_mismatch(2, sender, receiver({}), "rank 1 expected a tensor without a tag");
  check_mismatch(2, sender, receiver({.tag = "a", .shape = Shape{4}}), "expected [4] with tag");
  check_mismatch(2, sender, receiver({.tag = "a", .dtype = DType::f16}), "rank 0 sent f32[3]");
}

TEST_CASE("an exception wakes the ranks in every group, and keeps its type") {
  const auto program = [](const Group& world) {
    const Group pair = world.split(world.rank() / 2);
    if (world.rank() == 2) throw std::out_of_range("rank 2's own words");
    barrier(world.rank() == 3 ? pair : world);
  };
  CHECK_THROWS_WITH_AS(run_ranks(4, program), "rank 2's own words", std::out_of_range);

  const auto throws_a_number = [](const Group& world) {
    if (world.rank() == 1) throw 7;
    CHECK_THROWS_WITH_AS(barrier(world), Contains("rank 1 failed"), CommError);
  };
  CHECK_THROWS_AS(run_ranks(3, throws_a_number), int);
}

TEST_CASE("a rank that returns early is named") {
  const auto program = [](const Group& world) {
    for (int step = 0; step < 3 - world.rank(); ++step) (void)all_reduce(ones({1}), world);
  };
  CHECK_THROWS_WITH_AS(
      run_ranks(2, program),
      Contains("rank 1 has finished, while rank 0 waits for it in all_reduce(f32[1], sum), call 3"),
      CommError);
}

TEST_CASE("a cycle of waits is reported at once, with every link") {
  const auto across_subgroups = [](const Group& world) {
    const Group rows = world.split(world.rank() / 2, 0, "row");
    const Group columns = world.split(world.rank() % 2, 0, "column");
    barrier(world.rank() == 0 || world.rank() == 3 ? rows : columns);
  };
  CHECK_THROWS_WITH_AS(run_ranks(4, across_subgroups),
                       "deadlock: ranks wait for each other in a cycle, so reorder these calls:\n"
                       "  rank 0 waits for rank 1 in barrier(), call 1 of group \"row\"\n"
                       "  rank 1 waits for rank 3 in barrier(), call 1 of group \"column\"\n"
                       "  rank 3 waits for rank 2 in barrier(), call 1 of group \"row\"\n"
                       "  rank 2 waits for rank 0 in barrier(), call 1 of group \"column\"",
                       CommError);

  const auto all_send_first = [](const Group& world) {
    send(ones({1}), world, (world.rank() + 1) % world.size());
  };
  for (const int ranks : {2, 3, 20}) {
    CHECK_THROWS_WITH_AS(run_ranks(ranks, all_send_first),
                         Contains("rank 0 waits for rank 1 in send"), CommError);
  }

  const auto twin_groups = [](const Group& world) {
    const Group twin = world.split(0, 0, "twin");
    barrier(world.is_main() ? world : twin);
  };
  CHECK_THROWS_WITH_AS(run_ranks(2, twin_groups),
                       Contains("rank 1 waits for rank 0 in barrier() of group \"twin\""),
                       CommError);
}

TEST_CASE("a time-out names the stuck rank, while it is still stuck") {
  std::promise<void> reported;
  const auto program = [&](const Group& world) {
    if (world.rank() == 1) reported.get_future().wait();
    barrier(world);
  };
  const RunOptions options{.timeout = std::chrono::milliseconds(20),
                           .on_failure = [&](const Failure&) { reported.set_value(); }};
  CHECK_THROWS_WITH_AS(run_ranks(2, program, options),
                       Contains("rank 0 timed out after 20 ms of waiting for rank 1 in barrier"),
                       CommError);
}

TEST_CASE("a group that outlives its run is an error to use") {
  const std::vector<Group> groups = run_ranks(2, [](const Group& world) { return world; });
  CHECK_THROWS_WITH_AS(barrier(groups[0]), Contains("after its run_ranks"), CommError);
}

TEST_CASE("rank counts out of range are refused") {
  const auto idle = [](const Group&) {};
  CHECK_THROWS_WITH_AS(run_ranks(0, idle), Contains("at least 1"), InputError);
  CHECK_THROWS_WITH_AS(run_ranks(1025, idle), Contains("1 to 1024 ranks"), InputError);
}

TEST_CASE("ranks share the threads of ops") {
  const ScopedOpThreads six(6);
  const auto count = [](const Group&) { return op_threads(); };
  CHECK(run_ranks(2, count) == std::vector{3, 3});
  CHECK(run_ranks(7, count) == std::vector(7, 1));
}

TEST_CASE("a listener that communicates gets an error, and does not hear of itself for ever") {
  const auto program = [](const Group& world) {
    const CommObserver observer(world, [&](const CommEvent&) { barrier(world); });
    barrier(world);
  };
  CHECK_THROWS_WITH_AS(run_ranks(2, program), Contains("must not communicate"), InputError);
}

TEST_CASE("a connect function must make the world that was asked for") {
  const auto run = [](const Connect& connect) {
    run_ranks(2, [](const Group&) {}, {.connect = connect});
  };
  CHECK_THROWS_WITH_AS(run([](const WorldOptions&) { return connect_threads({.size = 3}); }),
                       Contains("rank 0 of 3"), InputError);
  CHECK_THROWS_WITH_AS(run([](const WorldOptions&) { return Backends(2); }), Contains("is null"),
                       InputError);
}

}  // namespace
}  // namespace goldshard
