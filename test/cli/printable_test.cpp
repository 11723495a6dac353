// A user's text must not steer the terminal, or forge a line of a report.

#include <doctest/doctest.h>

#include "cli/golden_run.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

// Escape, a new line, DEL, the one-character escape, and a change of writing direction.
const std::string nasty = "x\x1b[2J\nPASS\x7f\xc2\x9b\xe2\x80" + std::string("\xae");
const std::string shown = R"(x\x1b[2J\x0aPASS\x7f\xc2\x9b\xe2\x80\xae)";

void check_tame(const std::string& output, const std::string& expected = shown) {
  CAPTURE(output);
  CHECK(output.find_first_of("\x1b\x7f\x9b\xae") == std::string::npos);
  CHECK(output.find(expected) != std::string::npos);
}

TEST_CASE("op escapes the names of tensors") {
  const ScratchFolder scratch;
  const std::string file = scratch / "file";
  write_safetensors(file, {{"x", ones({2})}, {"out", ones({2})}, {nasty, ones({3})}});
  const Arguments relu{"op", "relu", "--in", file, "--against", file};
  check_tame(run_program(relu).out, "Not used: \"out\", \"" + shown);
  const Outcome json = run_program(relu + Arguments{"--json"});
  check_tame(json.out, "PASS");
  CHECK(json.json().at("unused").at(1) == nasty);
}

TEST_CASE("every command escapes the paths that it prints") {
  const ScratchFolder scratch;
  const std::string model = scratch / (nasty + ".json");
  const std::string folder = scratch / nasty;
  fs::copy("fixtures/dumps/gpt2.json", model);
  const Arguments job = words("--batch 1 --seq 4 --tp 1 --model") + Arguments{model};
  for (const Arguments& command : {Arguments{"check"}, {"explain"}, {"train", "--save", folder}})
    check_tame(run_program(command + job).out, scratch / shown);
  check_tame(run_program({"train", "--resume", folder}).out);
  fs::remove_all(folder);
  check_tame(run_program(Arguments{"golden", "--out", folder} + job).out);

  // A wrong weight makes the report name the golden folder.
  write_safetensors(scratch / "rank0.safetensors", {{"transformer.ln_f.bias", ones({8})}});
  check_tame(run_program({"compare", folder, scratch.path(), "--html", scratch / "page"}).out);
  check_tame(contents_of(scratch / "page"));
}

TEST_CASE("an error is one line, whatever it quotes") {
  for (const Arguments& command : {Arguments{"op", nasty, "--in", "a", "--out", "b"},
                                   {"op", "exp", "--out", "b", "--in", nasty},
                                   {"check", "--dtype", nasty},
                                   {nasty}}) {
    check_bad_input(command, {shown});
  }
  const auto check_shown = [](const std::string& raw, const std::string& expected) {
    check_bad_input({"compare", raw, "dump"}, {"goldshard: " + expected + ":"});
  };
  check_shown("é 模型 🙂", "é 模型 🙂");
  check_shown("caf\xe9.txt", "caf\ufffd.txt");
  check_shown("\x9b \xff", "\ufffd \ufffd");
}

}  // namespace
}  // namespace goldshard::test
