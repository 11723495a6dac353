#include <doctest/doctest.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/core/error.hpp>

// This program has no /proc, as on macOS.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t readlink(const char* path, char* target,
                            size_t size) noexcept(noexcept(getpid())) {
  if (!std::string_view(path).starts_with("/proc/"))
    return readlinkat(AT_FDCWD, path, target, size);
  errno = ENOENT;
  return -1;
}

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

TEST_CASE("plug-ins are looked for beside the program, even without /proc") {
  CHECK_THROWS_WITH(run_on("gloo"), Contains(PLUGIN_FOLDER));
}

}  // namespace
}  // namespace goldshard
