#include <iostream>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/op_flags.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

namespace fs = std::filesystem;

class OpCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"op", "Run one op on your own tensors, or judge a kernel's result for it",
            "  goldshard op matmul --in ab.safetensors --out c.safetensors --out-dtype f32\n"
            "\nOps, with the tensors that they read and their options. The result is named out.\n"
            "With out.grad in the file, each float input's .grad is given too.\n" +
                list_of_ops()};
  }

  void declare(Flags& flags) override {
    flags.word("NAME", "OP", name_, "One of the ops below").required = true;
    flags.path("--in", "FILE", in_, "The inputs, as safetensors").required = true;
    flags.path("--out", "FILE", out_, "Where to write the results").required = true;
    declare_op_settings(flags, settings_);
    flags.toggle("--json", json_, "Print one JSON object");
  }

  Exit run(const Flags& flags) override {
    const Op& op = find_op(name_);
    check_options_apply(op, flags);
    const SafetensorsReader file(in_);
    const OpCall call = read_call(op, file, settings_);
    const NamedTensors outputs = run_op(op, call);
    write_safetensors(out_, outputs);
    return Exit::success;
  }

 private:
  std::string name_;
  fs::path in_;
  fs::path out_;
  OpSettings settings_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> op_command() {
  return std::make_unique<OpCommand>();
}

}  // namespace goldshard::cli
