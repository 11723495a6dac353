#include "io/memory_limit.hpp"

#include <doctest/doctest.h>

#include "support/files.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("the memory limit is the tightest of the machine's and any enclosing control group's") {
  const ScratchFolder root;
  const auto write = [&](const std::string& name, const std::string& contents) {
    std::filesystem::create_directories((root / name).parent_path());
    root.write(name, contents);
  };
  const auto limit = [&] { return system_memory_limit(root.path()).value().bytes; };
  write("proc/meminfo",
        "MemTotal:  900 kB\nMemFree: 7 kB\nHugePages_Total: 0\nSwapTotal: 100 kB\n");
  CHECK(limit() == 1024000);

  SUBCASE("version 2") {
    write("proc/self/cgroup", "0::/jobs/mine\n");
    write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
    CHECK(limit() == 1024000);
    write("sys/fs/cgroup/jobs/memory.max", "5000\n");
    CHECK(limit() == 5000);
  }
  SUBCASE("version 1, in a container that sees its own group as the top one") {
    write("proc/self/cgroup", "5:devices:/\n4:memory:/docker/abc\n0::/\n");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    CHECK(limit() == 1024000);
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
    CHECK(limit() == 4096);
  }
}

}  // namespace
}  // namespace goldshard::test
