// A golden folder that was damaged must not get a correct dump blamed.

#include <doctest/doctest.h>

#include <goldshard/tensor/elementwise.hpp>

#include "cli/golden_run.hpp"
#include "io/file.hpp"

namespace goldshard::test {
namespace {

namespace fs = std::filesystem;

std::string replaced(std::string whole, const std::string& part, const std::string& by) {
  REQUIRE(whole.find(part) != std::string::npos);
  for (std::size_t at = 0; (at = whole.find(part, at)) != std::string::npos; at += by.size())
    whole.replace(at, part.size(), by);
  return whole;
}

struct Folder {
  GoldenRun golden{
      "--model fixtures/dumps/llama.json --batch 2 --seq 4 --steps 2 --tp 2 --reduction rounded"};
  Tensors dump = golden.read();

  void edit(const std::string& file, const std::string& part, const std::string& by) const {
    write_file(golden.folder() / file, replaced(contents_of(golden.folder() / file), part, by));
  }

  void flip_a_bit(const std::string& file) const {
    std::string bytes = contents_of(golden.folder() / file);
    bytes[bytes.size() - 100] ^= 1;
    write_file(golden.folder() / file, bytes);
  }

  void check_blames(const std::string& file, const std::string& options = "") const {
    check_bad_input(golden.compare(dump) + words(options), {golden.folder() / file, "damaged"});
  }
};

TEST_CASE_FIXTURE(Folder, "one wrong bit in a golden tensor is found") {
  for (const char* file : {"dense.safetensors", "optimizer.safetensors"}) {
    flip_a_bit(file);
    check_blames(file);
    check_blames(file, "--exact");
    flip_a_bit(file);
  }
  flip_a_bit("rank1.safetensors");
  check_blames("rank1.safetensors", "--exact");
}

TEST_CASE_FIXTURE(Folder, "a changed setting is found") {
  edit("model/config.json", "0.3", "0.4");
  check_blames("model/config.json");
  edit("model/config.json", "0.4", "0.3");
  edit("manifest.json", "\"lr\":0.001", "\"lr\":0.002");
  check_blames("manifest.json");
  edit("manifest.json", "checksum", "checksun");
  check_bad_input(golden.compare(dump), {"manifest.json", "checksum"});
}

TEST_CASE_FIXTURE(Folder, "the files that a run starts from are checked before its dump fails") {
  const Tensor loss = dump.at("loss");
  for (const char* file : {"model/model.safetensors", "rank0.safetensors"}) {
    flip_a_bit(file);
    dump.at("loss") = loss;
    run_json(golden.partial(dump));
    dump.at("loss") = loss * 2;
    check_blames(file);
    fs::remove(golden.folder() / file);
    run_json(golden.compare(dump), 1);
  }
}

TEST_CASE_FIXTURE(Folder, "files that were only laid out anew are not damaged") {
  edit("manifest.json", "\"clip\":1.0", "\"clip\":1");
  edit("model/config.json", "0.3", "3e-1");
  for (const char* file : {"manifest.json", "model/config.json"}) {
    const fs::path path = golden.folder() / file;
    write_file(path, "\xef\xbb\xbf" + nlohmann::json::parse(contents_of(path)).dump(4));
    edit(file, "\n", "\r\n");
  }
  write_safetensors(golden.folder() / "dense.safetensors", dump, {{"saved", "again"}});
  run_json(golden.partial(dump));
}

// Written by: golden --model fixtures/dumps/gpt2.json --batch 1 --seq 2 --dtype bf16
TEST_CASE("a stored folder matches its digests") {
  const ScratchFolder copy;
  fs::copy("fixtures/golden-with-digests", copy.path(), fs::copy_options::recursive);
  fs::copy(copy / "dense.safetensors", copy / "rank0.safetensors");
  run_json({"compare", copy.path(), copy.path()});
  copy.write("model/config.json", replaced(contents_of(copy / "model/config.json"), "0.3", "0.4"));
  check_bad_input({"compare", copy.path(), copy.path()}, {"config.json", "damaged"});
}

}  // namespace
}  // namespace goldshard::test
