// While a command writes, nobody else may write the same thing, and a signal leaves nothing.

#include <doctest/doctest.h>
#include <sys/wait.h>

#include <csignal>

#include "cli/program.hpp"
#include "io/safetensors.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

const Arguments endless = words("--batch 1 --seq 2 --threads 1 --steps 1000000000");
const Arguments brief = words("--batch 1 --seq 2 --steps 1");

Arguments train_to(const fs::path& folder) {
  return {"train", "--save", folder};
}

Arguments golden_to(const fs::path& folder) {
  return {"golden", "--out", folder};
}

TEST_CASE("a signal leaves no hidden folder, nor the folders above it") {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const ScratchFolder scratch;
    Program program(golden_to(scratch / "new/g") + endless);
    wait_until([&] { return fs::exists(scratch / "new/.g.goldshard-partial"); });
    scratch.write("new/.g.goldshard-partial/model/half", "x");
    ::kill(program.pid(), number);
    CHECK(program.wait().status == 128 + number);
    CHECK(scratch.names().empty());
  }
}

TEST_CASE("a signal leaves no hidden file, and the earlier output as it was") {
  const ScratchFolder inputs;
  const Tensor square = ones({4096, 4096}, DType::bf16);  // Enough work to be interrupted.
  write_safetensors(inputs / "in", {{"a", square}, {"b", square}});
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const ScratchFolder scratch;
    Program program({"op", "matmul", "--in", inputs / "in", "--out", scratch.write("out", "old")});
    wait_until([&] { return scratch.names().size() > 1; });
    ::kill(program.pid(), number);
    CHECK(program.wait().status == 128 + number);
    CHECK(scratch.names() == Arguments{"out"});
    CHECK((contents_of(scratch / "out") == "old"));
  }
}

TEST_CASE("train leaves only its checkpoint when it is hung up on, unless under nohup") {
  for (const bool nohup : {false, true}) {
    const ScratchFolder scratch;
    Program program(train_to(scratch / "run") + endless + words("--save-every 1"),
                    [&] { std::signal(SIGHUP, nohup ? SIG_IGN : SIG_DFL); });
    wait_until([&] {
      return fs::exists(scratch / "run") && fs::exists(scratch / ".run.goldshard-partial");
    });
    ::kill(program.pid(), SIGHUP);
    if (nohup) ::kill(program.pid(), SIGTERM);
    CHECK(program.wait().status == (nohup ? 0 : 128 + SIGHUP));
    CHECK(scratch.names() == Arguments{"run"});
  }
}

TEST_CASE("a second writer of a folder is refused when it starts, until the first is killed") {
  const ScratchFolder scratch;
  const fs::path run = scratch / "run";
  {
    const Program first(train_to(run) + endless + words("--save-every 20"));
    // Halts it between two saves.
    wait_until([&] {
      ::kill(first.pid(), SIGSTOP);
      ::waitpid(first.pid(), nullptr, WUNTRACED);
      const bool between = fs::exists(run) && !fs::exists(scratch / ".run.goldshard-partial");
      if (!between) ::kill(first.pid(), SIGCONT);
      return between;
    });
    fs::create_directory_symlink("run", scratch / "link");
    for (const fs::path& name : {run, scratch / "run/", scratch / "link"}) {
      check_bad_input(train_to(name) + brief, {"being written by another process"});
    }
    fs::remove(scratch / "link");
    fs::remove_all(run);
    check_bad_input(golden_to(run) + brief, {"being written by another process"});
  }
  run_json(train_to(run) + brief);
  CHECK(scratch.names() == Arguments{"run"});
}

}  // namespace
}  // namespace goldshard::test
