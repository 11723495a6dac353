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
    write("sys/fs/cgroup/jobs/mine/memory.swap.max", "max\n");
    CHECK(limit() == 5000 + 102400);
    write("sys/fs/cgroup/jobs/memory.swap.max", "300\n");
    CHECK(limit() == 5300);
    write("sys/fs/cgroup/jobs/memory.max", "max\n");
    CHECK(limit() == 921600 + 300);
  }
  SUBCASE("version 1, mounted together with another controller") {
    write("proc/self/cgroup", "6:name=memory:/other\n4:cpu,memory:/job\n");
    write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
    write("sys/fs/cgroup/cpu,memory/job/memory.limit_in_bytes", "4096\n");
    CHECK(limit() == 4096);
    write("sys/fs/cgroup/cpu,memory/job/memory.memsw.limit_in_bytes", "9223372036854771712\n");
    CHECK(limit() == 4096 + 102400);
    write("sys/fs/cgroup/cpu,memory/memory.memsw.limit_in_bytes", "6000\n");
    CHECK(limit() == 6000);
    write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "2048\n");
    CHECK(limit() == 2048);
  }
  SUBCASE("version 1, in a container that sees its own group as the top one") {
    write("proc/self/cgroup", "5:devices:/\n4:memory:/docker/abc\n0::/\n");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    CHECK(limit() == 1024000);
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
    CHECK(limit() == 4096);
  }
}

TEST_CASE("a system without /proc has a memory limit too") {
  const ScratchFolder root;
  const std::optional<MemoryLimit> limit = system_memory_limit(root.path());
  REQUIRE(limit);
  CHECK(limit->bytes > 0x1p27);
  CHECK(limit->bytes < 0x1p50);
}

}  // namespace
}  // namespace goldshard::test
