#include <iostream>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "golden/suite_folder.hpp"
#include "judge/statistics/grants.hpp"

namespace goldshard::cli {
namespace {

class CasesCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"cases", "Write hard test cases for an op, or judge your kernel's results for them",
            "  goldshard cases rms_norm --out suite --with 'dtype=bf16 N=64..8192/64'\n"
            "  goldshard cases rms_norm --in suite --against results\n"
            "\nFor each suite/inputs/NAME.safetensors, write results/NAME.safetensors.\n"
            "suite/cases.json has each case's options. `goldshard op --help` lists the ops."};
  }

  void declare(Flags& flags) override {
    flags.word("NAME", "OP", name_, "The op to test").required = true;
    flags.path("--out", "DIR", out_, "Where to write the suite");
    flags.word("--with", "CHOICES", choices_,
               "The sizes, dtypes and options that your kernel supports, or the line of one case");
    flags.path("--in", "DIR", in_, "A suite that was written earlier");
    flags.path("--against", "DIR", against_, "Judge your kernel's results for that suite");
    declare_allowed(flags, allowed_);
    flags.toggle("--json", json_, "Print one JSON object instead of text");
  }

  [[nodiscard]] Paths paths() const override {
    return {{{"--in", in_}, {"--against", against_}}, {{"--out", out_}}};
  }

  Exit run(const Flags& flags) override {
    if (out_.empty() == in_.empty() || in_.empty() != against_.empty())
      refuse("give either --out DIR, or --in DIR with --against DIR");
    if (flags.given(out_.empty() ? "--with" : "--allow"))
      refuse("--with goes with --out, and --allow with --against");
    return out_.empty() ? judge_results() : write();
  }

 private:
  [[nodiscard]] Exit write() const {
    const std::int64_t count = write_suite(name_, choices_, out_);
    if (json_) {
      print_json({{"op", name_}, {"cases", count}, {"folder", out_.string()}});
    } else {
      std::cout << text("Wrote ", count, " cases of ", name_, " to ", printable(out_.string()),
                        ".\n");
    }
    return Exit::success;
  }

  [[nodiscard]] Exit judge_results() const {
    const JudgedSuite suite = judge_suite(name_, in_, against_, allowed_);
    if (json_) {
      Json object{{"op", name_},
                  {"verdict", to_string(suite.status)},
                  {"passed", suite.passed},
                  {"uncounted", suite.uncounted},
                  {"declined", suite.declined},
                  {"failed", suite.failed},
                  {"missing", suite.missing}};
      if (!suite.failed.empty()) object["failing_case"] = suite.failing_case;
      for (const TensorVerdict& each : suite.tensors) {
        if (!each.cause.empty()) object["causes"][each.name] = each.cause;
      }
      print_json(object);
    } else {
      std::cout << suite.report;
    }
    return suite ? Exit::success : Exit::disagreement;
  }

  std::string name_;
  std::string choices_;
  std::filesystem::path in_;
  std::filesystem::path out_;
  std::filesystem::path against_;
  Allowed allowed_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> cases_command() {
  return std::make_unique<CasesCommand>();
}

}  // namespace goldshard::cli
