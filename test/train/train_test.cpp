#include "train/train.hpp"

#include <doctest/doctest.h>

#include "support/files.hpp"
#include "support/jobs.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("an interrupted run saves, but over another run's checkpoint only if it is told to") {
  const ScratchFolder scratch;
  const auto stop_after = [&](int done, bool overwrite) {
    int asked = 0;
    const auto should_stop = [&] { return asked++ == done; };
    (void)train(
        fixture_job("llama"), {},
        {.steps = 9, .save = scratch / "run", .overwrite = overwrite, .should_stop = should_stop});
  };
  const auto step_in = [&](const char* name) { return Checkpoint(scratch / name).info().step; };
  stop_after(3, false);
  check_refused([&] { stop_after(4, false); }, {"another run's checkpoint, of step 3"});
  CHECK(step_in("run") == 3);
  stop_after(1, true);
  CHECK(step_in("run") == 1);
}

}  // namespace
}  // namespace goldshard::test
