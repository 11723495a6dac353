#include <doctest/doctest.h>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/core/error.hpp>

namespace goldshard {
namespace {

using doctest::Contains;

void run_on(const std::string& backend) {
  const auto idle = [](const Group&) {};
  run_ranks(1, idle, {.backend = backend});
}

TEST_CASE("a backend that cannot be loaded is refused with the reason") {
  CHECK_THROWS_WITH_AS(run_on("gloo"), Contains("there is no libgoldshard_gloo.so in"), InputError);
  CHECK_THROWS_WITH_AS(run_on("threads+gloo"), Contains("choose threads, mpi"), InputError);
  CHECK_THROWS_WITH_AS(run_on(""), Contains("choose threads, mpi"), InputError);
  CHECK_THROWS_WITH_AS(run_on("./CMakeLists.txt"), Contains("cannot be loaded"), InputError);
  CHECK_THROWS_WITH_AS(run_on(OLD_PLUGIN), Contains("has version 0"), InputError);
}

}  // namespace
}  // namespace goldshard
