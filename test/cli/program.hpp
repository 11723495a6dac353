#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/files.hpp"

// Runs the built goldshard as a user would: $GOLDSHARD_PROGRAM, or else the one beside this test.
namespace goldshard::test {

/// A `std::filesystem::path` converts to one of them.
using Arguments = std::vector<std::string>;

/// Splits at spaces: `words("check --tp 2 --model") + Arguments{folder}`.
[[nodiscard]] Arguments words(const std::string& line);
[[nodiscard]] Arguments operator+(Arguments first, const Arguments& second);

struct Outcome {
  /// As a shell gives it: 128 plus the signal's number if one killed the program.
  int status;
  std::string out;
  std::string err;

  /// Throws unless standard output is exactly one JSON value.
  [[nodiscard]] nlohmann::json json() const { return nlohmann::json::parse(out); }
};

/// The program, started and not yet waited for. It is killed at the end of the scope.
class Program {
 public:
  /// `prepare` runs in the child just before the program does, to set a limit for instance.
  explicit Program(const Arguments& arguments, const std::function<void()>& prepare = {});
  ~Program();
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  [[nodiscard]] int pid() const { return pid_; }
  [[nodiscard]] Outcome wait();

 private:
  ScratchFolder output_;
  int pid_ = 0;
};

/// Returns once `condition` holds. Fails the test if it never does.
void wait_until(const std::function<bool()>& condition);

[[nodiscard]] Outcome run_program(const Arguments& arguments);

/// Adds --json, and requires exit `status` and an empty standard error.
nlohmann::json run_json(const Arguments& arguments, int status = 0);

/// Checks for exit `status`, no output, and one line on standard error with each of `fragments`.
void check_failure(const Outcome& outcome, int status, const std::vector<std::string>& fragments);

/// Runs the program, and checks for such a failure with status 2.
void check_bad_input(const Arguments& arguments, const std::vector<std::string>& fragments);

[[nodiscard]] inline bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace goldshard::test
