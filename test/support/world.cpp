#include "support/world.hpp"

#include <cstdlib>
#include <string>

namespace goldshard::test {

void on_ranks(int ranks, const std::function<void(const Group&)>& fn) {
  const char* backend = std::getenv("GOLDSHARD_TEST_BACKEND");      // NOLINT(concurrency-mt-unsafe)
  const char* processes = std::getenv("GOLDSHARD_TEST_PROCESSES");  // NOLINT(concurrency-mt-unsafe)
  if (processes != nullptr && std::stoi(processes) != ranks) return;
  run_ranks(ranks, fn, {.backend = backend != nullptr ? backend : "threads"});
}

}  // namespace goldshard::test
