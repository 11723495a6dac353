#include <doctest/doctest.h>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

std::string output_of(const std::string& line) {
  const Outcome outcome = run_program(words(line));
  CHECK(outcome.status == 0);
  return outcome.out;
}

TEST_CASE("a value follows a space or an equals sign, and the last one counts") {
  const std::string two = output_of("explain --tp 2");
  CHECK(two != output_of("explain --tp 4"));
  CHECK(two == output_of("explain --tp=2"));
  CHECK(two == output_of("explain --tp none --tp 2"));
  CHECK(two == output_of("explain --tp 2 --json --json=false"));
  CHECK(output_of("explain --tp 2 --json=true") == output_of("explain --tp 2 --json"));
}

TEST_CASE("bad arguments are refused by name") {
  check_bad_input(words("chek"), {"unknown command chek"});
  check_bad_input(words("check train"), {"unexpected argument train"});
  check_bad_input(words("check --t 2"), {"unexpected argument --t"});
  check_bad_input(words("check --tp"), {"--tp needs a value"});
  check_bad_input(words("check --tp= 2"), {"unexpected argument 2"});
  check_bad_input(words("check --tp -1"), {"--tp", "\"-1\""});
  check_bad_input(words("check --json=maybe"), {"--json", "maybe"});
  check_bad_input(words("golden"), {"--out is required"});
  check_bad_input(words("compare a"), {"DUMP is required"});
  check_bad_input(words("compare a b c"), {"unexpected argument c"});
}

TEST_CASE("positional arguments may follow options, and start with a dash after --") {
  check_bad_input(words("compare --threads 1 a=b --exact c"), {"a=b: is not a golden folder"});
  check_bad_input(words("compare -- --help b"), {"--help: is not a golden folder"});
}

TEST_CASE("--help needs no other argument, and shows defaults") {
  const std::string help = output_of("compare --help");
  CHECK(help == output_of("compare --unknown -h"));
  CHECK(help == output_of("--help compare"));
  CHECK(help.find("Usage: goldshard compare [OPTIONS] GOLDEN DUMP\n") != std::string::npos);
  const std::string grouped = output_of("check -h");
  const std::size_t row =
      grouped.find("\n  --pp N                      Number of pipeline stages. Default: 1.\n");
  CHECK(grouped.find("\nParallelism:\n") < row);
  CHECK(row < grouped.find("\nRunning:\n"));
  CHECK(grouped.find("\nRunning:\n") != std::string::npos);
}

}  // namespace
}  // namespace goldshard::test
