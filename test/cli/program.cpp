#include "cli/program.hpp"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <thread>
#include <utility>

namespace goldshard::test {
namespace {

std::string program_path() {
  if (const char* path = std::getenv("GOLDSHARD_PROGRAM")) return path;
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("goldshard");
}

void redirect(int descriptor, const std::filesystem::path& file) {
  ::dup2(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), descriptor);
}

}  // namespace

Arguments words(const std::string& line) {
  std::istringstream stream(line);
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Program::Program(const Arguments& arguments, const std::function<void()>& prepare) {
  Arguments command = Arguments{program_path()} + arguments;
  std::vector<char*> argv;
  for (std::string& argument : command) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const std::filesystem::path out = output_ / "out";
  const std::filesystem::path err = output_ / "err";

  pid_ = ::fork();
  if (pid_ == 0) {
    redirect(STDOUT_FILENO, out);
    redirect(STDERR_FILENO, err);
    for (const int number : {SIGINT, SIGHUP}) std::signal(number, SIG_DFL);  // Even under nohup.
    if (prepare) prepare();
    ::execv(argv[0], argv.data());
    ::_exit(127);
  }
  REQUIRE(pid_ > 0);
}

Program::~Program() {
  if (pid_ <= 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

Outcome Program::wait() {
  int status = 0;
  REQUIRE(::waitpid(std::exchange(pid_, 0), &status, 0) > 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          contents_of(output_ / "out"), contents_of(output_ / "err")};
}

void wait_until(const std::function<bool()>& condition) {
  for (int waits = 0; !condition(); ++waits) {
    REQUIRE(waits < 60000);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

Outcome run_program(const Arguments& arguments) {
  return Program(arguments).wait();
}

nlohmann::json run_json(const Arguments& arguments, int status) {
  const Outcome outcome = run_program(arguments + Arguments{"--json"});
  REQUIRE(outcome.err == "");
  REQUIRE(outcome.status == status);
  return outcome.json();
}

void check_failure(const Outcome& outcome, int status, const std::vector<std::string>& fragments) {
  CAPTURE(outcome.err);
  CHECK(outcome.status == status);
  CHECK(outcome.out == "");
  CHECK(std::count(outcome.err.begin(), outcome.err.end(), '\n') == 1);
  for (const std::string& fragment : fragments) {
    CAPTURE(fragment);
    CHECK(outcome.err.find(fragment) != std::string::npos);
  }
}

void check_bad_input(const Arguments& arguments, const std::vector<std::string>& fragments) {
  check_failure(run_program(arguments), 2, fragments);
}

}  // namespace goldshard::test
