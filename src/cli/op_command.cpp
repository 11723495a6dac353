#include <iostream>

#include "cli/command.hpp"
#include "cli/memory_option.hpp"
#include "cli/op_flags.hpp"
#include "cli/op_report.hpp"
#include "core/text.hpp"
#include "verify/memory_estimate.hpp"

namespace goldshard::cli {
namespace {

namespace fs = std::filesystem;

class OpCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"op", "Run one op on your own tensors, or judge a kernel's result for it",
            "  goldshard op matmul --in ab.safetensors --out c.safetensors --out-dtype f32\n"
            "  goldshard op attention --in qkv.safetensors --against kernel.safetensors\n"
            "\nOps, with the tensors that they read and their options. The result is named out.\n"
            "With out.grad in the file, each float input's .grad is given too.\n" +
                list_of_ops()};
  }

  void declare(Flags& flags) override {
    flags.word("NAME", "OP", name_, "One of the ops below").required = true;
    flags.path("--in", "FILE", in_, "The inputs, as safetensors").required = true;
    flags.path("--out", "FILE", out_, "Where to write the results");
    flags.path("--against", "FILE", against_, "Your kernel's results, to be judged");
    declare_op_settings(flags, settings_);
    memory_.declare(flags);
    flags.toggle("--json", json_, "Print one JSON object");
  }

  Exit run(const Flags& flags) override {
    const Op op = find_op(name_, settings_);
    check_options_apply(op, flags);
    check_paths();
    const SafetensorsReader file(in_);
    memory_.require(
        estimate_op(op, file, settings_, against_.empty() ? OpWork::run : OpWork::judge), op.name,
        "use smaller inputs");
    const OpCall call = read_call(op, file, settings_);
    std::optional<SafetensorsReader> kernel;
    if (!against_.empty()) kernel.emplace(against_);
    std::optional<SafetensorsWriter> writer;
    if (!out_.empty()) writer.emplace(out_);

    OpOutcome outcome{op.name, call.ranks, run_op(op, call), file.names(), op.advice};
    std::erase_if(outcome.unused, [&](const std::string& name) { return call.has(name); });
    for (const OpInput& input : op.inputs) {
      if (!call.has(input.name)) outcome.absent.push_back(input.name);
    }
    if (kernel) outcome.verdict = judge(op, call, outcome.outputs, *kernel);
    if (writer) {
      for (const auto& [name, value] : outcome.outputs) writer->add(name, value);
      writer->commit();
    }
    if (json_) {
      print_json(outcome);
    } else {
      std::cout << report(outcome);
    }
    return !outcome.verdict || outcome.verdict->passes() ? Exit::success : Exit::disagreement;
  }

 private:
  void check_paths() const {
    if (out_.empty() && against_.empty()) refuse("give --out FILE, --against FILE or both");
    for (const fs::path& source : {in_, against_}) {
      if (std::error_code absent; fs::equivalent(source, out_, absent)) {
        refuse("--out would overwrite ", source.string(), "; name another file");
      }
    }
  }

  std::string name_;
  fs::path in_;
  fs::path out_;
  fs::path against_;
  OpSettings settings_;
  MemoryOption memory_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> op_command() {
  return std::make_unique<OpCommand>();
}

}  // namespace goldshard::cli
