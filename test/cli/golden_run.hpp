#pragma once

#include <map>
#include <string>

#include <doctest/doctest.h>

#include "cli/program.hpp"
#include "io/safetensors.hpp"

namespace goldshard::test {

using Tensors = std::map<std::string, Tensor>;

/// A golden folder that the program has just written, and dumps to compare with it.
class GoldenRun {
 public:
  explicit GoldenRun(const std::string& options, const Tensors& batch = {})
      : GoldenRun(words(options), batch) {}

  explicit GoldenRun(const Arguments& options, const Tensors& batch = {}) {
    Arguments command = Arguments{"golden", "--out", folder()} + options;
    if (!batch.empty()) {
      write_safetensors(scratch_ / "tokens.safetensors", batch);
      command = command + Arguments{"--tokens", scratch_ / "tokens.safetensors"};
    }
    run_json(command);
  }

  [[nodiscard]] std::filesystem::path folder() const { return scratch_ / "golden"; }
  [[nodiscard]] Tensors read(const std::string& file = "dense.safetensors") const {
    return read_safetensors(folder() / file);
  }

  /// The command that judges a dump in which rank 0 has `tensors`.
  [[nodiscard]] Arguments compare(const Tensors& tensors) const {
    write_safetensors(scratch_ / "rank0.safetensors", tensors);
    return {"compare", folder(), scratch_.path()};
  }

  /// The same for a dump that leaves ranks or parameters out.
  [[nodiscard]] Arguments partial(const Tensors& tensors) const {
    return compare(tensors) + Arguments{"--partial"};
  }

  /// The same for a dump of several ranks.
  [[nodiscard]] Arguments compare_ranks(const std::vector<Tensors>& ranks) const {
    for (std::size_t rank = 1; rank < ranks.size(); ++rank)
      write_safetensors(scratch_ / ("rank" + std::to_string(rank) + ".safetensors"), ranks[rank]);
    return compare(ranks.at(0));
  }

  /// "pass", "inconclusive", or why `compare` fails a dump that is right except that `name` is
  /// `value`.
  [[nodiscard]] std::string cause(const std::string& name, const Tensor& value) const {
    Tensors dump = read();
    dump.at(name) = value;
    const auto result = run_program(partial(dump) + Arguments{"--json"}).json();
    if (result.at("verdict") != "fail") return result.at("verdict");
    CHECK(result.at("first").at("tensor") == name);
    return result.at("first").at("cause");
  }

 private:
  ScratchFolder scratch_;
};

}  // namespace goldshard::test
