#pragma once

#include <map>
#include <string>

#include "cli/program.hpp"
#include "io/safetensors.hpp"

namespace goldshard::test {

using Tensors = std::map<std::string, Tensor>;

/// A golden folder that the program has just written, and dumps to compare with it.
class GoldenRun {
 public:
  explicit GoldenRun(const std::string& options) {
    run_json(words("golden " + options) + Arguments{"--out", folder()});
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

 private:
  ScratchFolder scratch_;
};

}  // namespace goldshard::test
