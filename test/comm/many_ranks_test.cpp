#include <ctime>
#include <thread>

#include "comm/support.hpp"

namespace goldshard {
namespace {

double thread_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

TEST_CASE("256 ranks reduce, in the world and in a 16 by 16 mesh") {
  const Tensor all = normal({256, 300}, {.seed = 1});
  const Tensor total = sum(all, 0);
  run_ranks(256, [&](const Group& world) {
    CHECK(same_bits(all_reduce(row(all, world.rank()), world), total));
    const Group rows = world.split(world.rank() / 16);
    const Group columns = world.split(world.rank() % 16);
    const Sum share = Sum(row(all, world.rank())).partial_over(rows).partial_over(columns);
    CHECK(same_bits(share.round(DType::f32), total));
    // More ranks than the dtype can count.
    CHECK(all_reduce(full({}, world.rank() == 0 ? 100 : 0, DType::i8), world,
                     {ReduceOp::avg, Algorithm::tree})
              .item() == 0);
  });
}

TEST_CASE("a waiting rank sleeps") {
  const std::vector<double> seconds = run_ranks(2, [](const Group& world) {
    if (world.is_main()) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    const double before = thread_cpu_seconds();
    barrier(world);
    return thread_cpu_seconds() - before;
  });
  CHECK(seconds[1] < 0.1);  // Of processor time, which a busy machine does not stretch.
}

}  // namespace
}  // namespace goldshard
