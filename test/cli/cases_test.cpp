#include <fstream>

#include "cli/program.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

struct SuiteFiles {
  ScratchFolder scratch;
  fs::path suite = scratch / "suite";
  fs::path results = scratch / "results";
  Arguments judge = words("cases rms_norm") + Arguments{"--in", suite, "--against", results};

  void write(const std::string& choices) const {
    (void)run_json(words("cases rms_norm --with") + Arguments{choices, "--out", suite});
    fs::remove_all(results);
    fs::copy(suite / "golden", results);
  }
  void spoil(const std::string& name) const {
    const fs::path file = results / (name + ".safetensors");
    write_safetensors(file, {{"out", read_safetensors(file).at("out") * 1.03}});
  }
};

TEST_CASE_FIXTURE(SuiteFiles, "cases judges a folder of results") {
  write("dtype=bf16 cases=6 rows=1..40 N=8..99 eps=1e-5");
  CHECK(run_json(judge).at("passed") == 6);

  write_safetensors(results / "001.safetensors", {});
  CHECK(run_json(judge).at("declined") == 1);
  fs::remove(results / "002.safetensors");
  const auto lacking = run_json(judge, 1);
  CHECK(lacking.at("verdict") == "inconclusive");
  CHECK(lacking.at("missing") == Arguments{"002"});

  spoil("000");
  const auto wrong = run_json(judge, 1);
  CHECK(wrong.at("failed") == Arguments{"000"});
  CHECK(wrong.at("causes").at("out") == "scaled");

  const auto inputs = read_safetensors(suite / "inputs/000.safetensors");
  write(wrong.at("failing_case"));
  CHECK(same_bits(read_safetensors(suite / "inputs/000.safetensors").at("x"), inputs.at("x")));
  CHECK_FALSE(fs::exists(suite / "inputs/001.safetensors"));
}

TEST_CASE_FIXTURE(SuiteFiles, "cases refuses what it cannot use") {
  write("cases=1");
  check_bad_input(words("cases rms_norm"), {"either --out"});
  check_bad_input(judge + words("--with N=3"), {"--with goes with --out"});
  check_bad_input(words("cases rms_norm --with M=3 --out") + Arguments{suite}, {"the names are"});
  check_bad_input(words("cases relu") + Arguments{"--in", suite, "--against", results},
                  {"is a suite of", "rms_norm"});
  write_safetensors(results / "000.safetensors", {{"y", ones({3})}});
  check_bad_input(judge, {"case \"000\"", "no result"});
  std::ofstream(suite / "cases.json") << R"({"format": 2})";
  check_bad_input(judge, {"has format 2"});
  std::ofstream(suite / "cases.json") << R"({"format": 1, "op": "rms_norm", "cases": [3]})";
  check_bad_input(judge, {"is not the index of a suite"});
}

TEST_CASE("a suite of format 1 is still judged") {
  const Arguments judge =
      words("cases rms_norm --in fixtures/suite-1 --against fixtures/suite-1/golden");
  CHECK(run_json(judge).at("passed") == 2);
}

}  // namespace
}  // namespace goldshard::test
