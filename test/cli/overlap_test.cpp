#include "io/overlap.hpp"

#include <doctest/doctest.h>

#include "cli/program.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

Arguments small(const std::string& command) {
  return words(command + " --layers 1 --batch 1 --seq 4");
}

void check_spares(const fs::path& file, const Arguments& command) {
  CAPTURE(command.back());
  const std::string before = contents_of(file);
  check_bad_input(command, {"would overwrite"});
  CHECK((contents_of(file) == before));
}

TEST_CASE("an output is refused if it names an input file, under any spelling or link") {
  const ScratchFolder scratch;
  const fs::path tokens = scratch.write("in/ids.json", "[[1, 2, 3]]");
  fs::create_symlink(tokens, scratch / "soft");
  fs::create_hard_link(tokens, scratch / "hard");
  fs::create_directory_symlink("in", scratch / "way");
  for (const char* name : {"in/ids.json", "in/../in/./ids.json", "soft", "hard", "way/ids.json"}) {
    check_spares(tokens, {"explain", "--tokens", tokens, "--trace", scratch / name});
    check_spares(tokens, {"explain", "--tokens", scratch / name, "--trace", tokens});
  }
}

TEST_CASE("a page may join a dump or a golden folder, but replaces none of their files") {
  const ScratchFolder scratch;
  run_json(small("golden") + Arguments{"--out", scratch / "golden"});
  scratch.write("dump/logs/of/today", "mine");
  fs::copy(scratch / "golden/rank0.safetensors", scratch / "blob");
  fs::create_symlink("../blob", scratch / "dump/rank0.safetensors");
  const Arguments compare{"compare", scratch / "golden", scratch / "dump", "--html"};
  for (const char* name : {"dump/rank0.safetensors", "blob", "dump/logs/of/today",
                           "golden/manifest.json", "golden/model/config.json"})
    check_spares(scratch / name, compare + Arguments{scratch / name});
  check_bad_input(compare + Arguments{scratch / "dump/rank1.safetensors"}, {"--html", "DUMP"});

  for (const char* name : {"dump/report.html", "dump/report.html", "golden/report.html"}) {
    run_json(compare + Arguments{scratch / name});
    CHECK(contents_of(scratch / name).starts_with("<!doctype html>"));
  }
}

TEST_CASE("golden does not replace the folder that its model or its tokens come from") {
  const ScratchFolder scratch;
  const fs::path folder = scratch / "golden";
  const Arguments golden = small("golden") + Arguments{"--out", folder};
  run_json(golden);
  fs::create_directory_symlink(folder / "model", scratch / "link");
  for (const Arguments& input : {Arguments{"--model", folder / "model"},
                                 {"--model", scratch / "link"},
                                 {"--model", folder / "model/config.json"},
                                 {"--tokens", folder / "dense.safetensors"},
                                 {"--text", folder / "manifest.json"}})
    check_spares(folder / "manifest.json", golden + words("--seed 1") + input);

  // The user's own file stays in the new folder.
  run_json(golden + Arguments{"--tokens", scratch.write("golden/ids", "1 2 3 4")});
  CHECK(contents_of(folder / "ids") == "1 2 3 4");
}

TEST_CASE("train does not save onto its model, but may save inside its folder") {
  const ScratchFolder scratch;
  const fs::path base = scratch / "base";
  run_json(small("train") + Arguments{"--save", base});
  for (const fs::path& model : {base, base / "", base / "config.json"}) {
    check_spares(base / "model.safetensors",
                 small("train --overwrite") + Arguments{"--save", base, "--model", model});
  }
  check_spares(base / "config.json", {"explain", "--model", base, "--trace", base / "config.json"});
  for (int time = 0; time < 2; ++time) {
    run_json(small("train --overwrite") + Arguments{"--model", base, "--save", base / "tuned"});
    run_json(small("explain") + Arguments{"--model", base, "--trace", base / "step.json"});
  }
  run_json({"train", "--steps", "4", "--model", base, "--resume", base, "--save", base});
}

TEST_CASE("two outputs cannot share a path") {
  const ScratchFolder scratch;
  const NamedPath first{"--trace", scratch / "new"};
  const Paths twice{.outputs = {first, {"--html", scratch / "./new"}}};
  check_refused([&] { refuse_overlap(twice); }, {"--trace and --html both name"});
  CHECK_NOTHROW(refuse_overlap({.outputs = {first, {"--html", scratch / "other"}, {"--out", ""}}}));
}

}  // namespace
}  // namespace goldshard::test
