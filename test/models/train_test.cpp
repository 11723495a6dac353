#include "train/train.hpp"

#include <doctest/doctest.h>

#include "support/files.hpp"
#include "support/jobs.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("an interrupted run replaces only a checkpoint that it has caught up with") {
  const ScratchFolder scratch;
  const auto stop_after = [&](int done, int steps) {
    int asked = 0;
    const auto should_stop = [&] { return asked++ == done; };
    (void)train(fixture_job("llama"), {},
                {.steps = steps, .save = scratch / "run", .should_stop = should_stop});
  };
  const auto step_in = [&](const char* name) { return Checkpoint(scratch / name).info().step; };
  stop_after(3, 9);
  CHECK_THROWS_WITH(stop_after(1, 9), doctest::Contains("still holds step 3"));
  CHECK(step_in("run") == 3);
  CHECK(step_in("run.rescued") == 1);
  stop_after(4, 9);
  CHECK(step_in("run") == 4);
  stop_after(2, 2);  // A run that reaches its end was meant.
  CHECK(step_in("run") == 2);
}

}  // namespace
}  // namespace goldshard::test
