// Whatever happens during a save, the folder holds the earlier checkpoint or the new one.

#include <doctest/doctest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "cli/program.hpp"
#include "io/staged_folder.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

constexpr int not_permitted = 77;

// In the child: makes a system call fail from now on.
void fail_system_call(unsigned number, unsigned error) {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0) {
    ::_exit(not_permitted);
  }
}

bool was_skipped(const Outcome& outcome) {
  if (outcome.status == not_permitted)
    MESSAGE("Skipped: this system does not let the test do that.");
  return outcome.status == not_permitted;
}

// Halts the program before and after each system call. The disk is then as a kill would leave it.
Outcome run_in_steps(const Arguments& arguments, const std::function<void()>& prepare,
                     const std::function<bool()>& may_go_on) {
  Program program(arguments, [&] {
    ::setenv("ASAN_OPTIONS", "detect_leaks=0", 1);  // The leak checker needs ptrace for itself.
    if (::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) ::_exit(not_permitted);
    prepare();
  });
  for (siginfo_t event{}; ::waitid(P_ALL, 0, &event, WEXITED | WNOWAIT | __WALL) == 0;) {
    if (event.si_pid == program.pid() && event.si_code != CLD_TRAPPED) break;
    ::waitpid(event.si_pid, nullptr, __WALL);
    if (event.si_code != CLD_TRAPPED) continue;
    ::ptrace(PTRACE_SETOPTIONS, event.si_pid, nullptr, PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL);
    if (!may_go_on()) ::kill(program.pid(), SIGKILL);
    ::ptrace(PTRACE_SYSCALL, event.si_pid, nullptr, nullptr);
  }
  return program.wait();
}

// A checkpoint at step 3 with a file of the user's in it, and the command that makes it step 4.
struct Saves {
  ScratchFolder scratch;
  fs::path folder = scratch / "run";
  Arguments command =
      words("train --steps 4 --threads 1") + Arguments{"--resume", folder, "--save", folder};
  std::string earlier;
  std::string later;

  Saves() {
    reset();
    run_json(command);
    later = on_disk();
    reset();
    earlier = on_disk();
    REQUIRE((earlier != later));
  }

  void reset() const {
    fs::remove_all(folder);
    fs::copy("fixtures/checkpoint-1", folder);
    scratch.write("run/notes", "mine");
  }

  [[nodiscard]] std::string on_disk() const {
    std::string bytes;
    for (const char* name : {"checkpoint.json", "config.json", "model.safetensors",
                             "optimizer.safetensors", "notes"}) {
      bytes += contents_of(committed_folder(folder) / name);
    }
    return bytes;
  }

  void check_next_save_succeeds() const {
    run_json(command);
    CHECK((on_disk() == later));
    CHECK(scratch.names() == Arguments{"run"});
    reset();
  }
};

TEST_CASE_FIXTURE(Saves, "a kill at any point of a save leaves one whole checkpoint") {
  std::function<void()> prepare = [] {};
  SUBCASE("where folders can be swapped") {}
  SUBCASE("where they cannot, as on NFS") {
    prepare = [] { fail_system_call(SYS_renameat2, EINVAL); };
  }

  // Besides looking at every halt, note those at which the folder's neighbours or contents change.
  std::vector<int> turning_points;
  std::pair last{scratch.names(), earlier};
  int halts = 0;
  const Outcome whole = run_in_steps(command, prepare, [&] {
    const std::pair now{scratch.names(), on_disk()};
    CHECK((now.second == last.second || now.second == later));
    if (now != last) turning_points.insert(turning_points.end(), {halts - 10, halts, halts + 20});
    last = now;
    return ++halts > 0;
  });
  if (was_skipped(whole)) return;
  CHECK(whole.status == 0);
  CHECK((last.second == later));
  REQUIRE(turning_points.size() >= 9);
  reset();

  int kills = 0;
  for (const int point : turning_points) {
    CAPTURE(point);
    halts = 0;
    kills +=
        run_in_steps(command, prepare, [&] { return halts++ < point; }).status == 128 + SIGKILL;
    check_next_save_succeeds();
  }
  CHECK(kills >= 6);
}

TEST_CASE_FIXTURE(Saves, "files that are added just before the swap are kept") {
  Arguments added;
  const auto add_after_the_notes_are_linked = [&] {
    if (fs::exists(scratch / ".run.goldshard-partial/notes") && on_disk() == earlier &&
        added.size() < 12) {
      added.push_back(scratch.write("run/late" + std::to_string(added.size()), "late"));
    }
    return true;
  };
  const Outcome outcome = run_in_steps(
      command, [] {}, add_after_the_notes_are_linked);
  if (was_skipped(outcome)) return;
  CHECK(outcome.status == 0);
  CHECK(added.size() == 12);
  for (const std::string& file : added) CHECK(fs::exists(file));
  CHECK((on_disk() == later));
}

TEST_CASE_FIXTURE(Saves, "a folder that gets in the way during the run costs none of the work") {
  fs::rename(folder, scratch / "start");
  command = words("train --steps 4 --threads 1") +
            Arguments{"--resume", scratch / "start", "--save", folder};
  // The staging folder appears for the check before the first step, and again for the save.
  int changes_to_wait = 0;
  SUBCASE("before the save") {
    changes_to_wait = 2;
  }
  SUBCASE("during it") {
    changes_to_wait = 3;
  }
  bool was_staging = false;
  const auto make_the_folder = [&] {
    const bool is_staging = fs::exists(scratch / ".run.goldshard-partial");
    if (std::exchange(was_staging, is_staging) != is_staging && --changes_to_wait == 0) {
      scratch.write("run/notes", "mine");
    }
    return true;
  };
  const Outcome outcome = run_in_steps(
      command, [] {}, make_the_folder);
  if (was_skipped(outcome)) return;
  check_failure(outcome, 3, {"left alone", "Step 4 was saved to", "run.rescued"});
  CHECK(scratch.names() == Arguments{"run", "run.rescued", "start"});
  fs::rename(folder / "notes", scratch / "run.rescued/notes");
  folder = scratch / "run.rescued";
  CHECK((on_disk() == later));
}

TEST_CASE_FIXTURE(Saves, "a run that diverges does not replace the last good checkpoint") {
  // After one step the weights are still finite, and only the next loss shows what they are worth.
  for (const char* options : {"--steps 9 --dp 2", "--steps 9 --save-every 1 --pp 2", "--steps 1",
                              "--steps 9 --save-every 1 --dtype f16 --loss-scale 4"}) {
    CAPTURE(options);
    const auto result = run_json(words("train --batch 1 --seq 4 --lr 1e30 --overwrite") +
                                     words(options) + Arguments{"--save", folder},
                                 1);
    CHECK(result.at("diverged") == true);
    CHECK(fs::equivalent(result.at("saved").get<std::string>(), scratch / "run.rescued"));
    CHECK((on_disk() == earlier));
    fs::remove_all(scratch / "run.rescued");
  }
}

TEST_CASE_FIXTURE(Saves, "a checkpoint that arrives during the run is not replaced") {
  fs::rename(folder, scratch / "other");
  int changes_to_wait = 3;  // Until the staging folder appears again, for the save.
  bool was_staging = false;
  const auto bring_the_other = [&] {
    const bool is_staging = fs::exists(scratch / ".run.goldshard-partial");
    if (std::exchange(was_staging, is_staging) != is_staging && --changes_to_wait == 0)
      fs::rename(scratch / "other", folder);
    return true;
  };
  const Outcome outcome = run_in_steps(
      words("train --layers 1 --batch 1 --seq 4 --threads 1") + Arguments{"--save", folder}, [] {},
      bring_the_other);
  if (was_skipped(outcome)) return;
  check_failure(outcome, 3, {"another run's checkpoint", "run.rescued"});
  CHECK((on_disk() == earlier));
}

TEST_CASE_FIXTURE(Saves, "a folder that is mounted inside a checkpoint is not emptied") {
  const fs::path disk = scratch.write("disk/data", "mine").parent_path();
  const fs::path inside = folder / "mounted";
  fs::create_directory(inside);
  const auto mount_for_the_child_alone = [&] {
    if (::unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0 ||
        ::mount(disk.c_str(), inside.c_str(), nullptr, MS_BIND, nullptr) != 0) {
      ::_exit(not_permitted);
    }
  };
  const Outcome outcome = Program(command, mount_for_the_child_alone).wait();
  if (was_skipped(outcome)) return;
  check_failure(outcome, 2, {"mounted: is a mount point"});
  CHECK(fs::exists(disk / "data"));
}

TEST_CASE_FIXTURE(Saves, "a file system without locks is saved to all the same") {
  const Outcome outcome = Program(command, [] { fail_system_call(SYS_flock, ENOSYS); }).wait();
  if (was_skipped(outcome)) return;
  CHECK(outcome.status == 0);
  CHECK((on_disk() == later));
  CHECK(scratch.names() == Arguments{"run"});
}

TEST_CASE_FIXTURE(Saves, "a full disk fails all ranks, and leaves the earlier checkpoint") {
  const auto check_fails = [&](const std::function<void()>& prepare, const std::string& reason) {
    const Outcome outcome = Program(command + words("--tp 2 --dp 2"), prepare).wait();
    if (was_skipped(outcome)) return;
    check_failure(outcome, 3, {"cannot be written", reason});
    CHECK((on_disk() == earlier));
    CHECK(scratch.names() == Arguments{"run"});
  };
  for (const char* file : {"model.safetensors", "optimizer.safetensors"}) {
    const rlim_t size = fs::file_size(folder / file);
    for (const rlim_t room : {size / 4, size - 1}) {
      const rlimit limit{room, room};
      check_fails([&] { ::setrlimit(RLIMIT_FSIZE, &limit); }, "File too large");
    }
  }
  check_fails([] { fail_system_call(SYS_fsync, ENOSPC); }, "No space left");
  check_next_save_succeeds();
}

}  // namespace
}  // namespace goldshard::test
