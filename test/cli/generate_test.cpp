#include <doctest/doctest.h>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

Arguments generate(const std::string& options) {
  return words("generate --prompt-ids 1,2,3 --max-new-tokens 4 " + options);
}

TEST_CASE("generate prints the same tokens and digest on any split") {
  const nlohmann::json dense = run_json(generate("--tp 1"));
  CHECK(dense.at("tokens").size() == 4);
  CHECK(run_json(generate("--tp 3 --sp --pp 2")) == dense);
  CHECK(run_json(generate("--quantize 4")).at("digest") != dense.at("digest"));
}

TEST_CASE("generate accepts the options of training, and says that they have no effect") {
  const Outcome outcome = run_program(generate("--lr 0.1 --json"));
  CHECK(outcome.status == 0);
  CHECK(outcome.err == "goldshard: generate does not train, so --lr has no effect\n");
  CHECK(outcome.json() == run_json(generate("--tp 1")));
}

TEST_CASE("generate refuses bad options by name") {
  check_bad_input(generate("--group-size 32"), {"--group-size needs --quantize"});
  check_bad_input(generate("--memory-limit 0.001"), {"needs about", "--memory-limit"});
  check_bad_input(generate("--prompt-ids 1,x"), {"--prompt-ids"});
}

}  // namespace
}  // namespace goldshard::test
