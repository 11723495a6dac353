#include <iostream>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/memory_option.hpp"
#include "core/text.hpp"
#include "io/safetensors.hpp"
#include "io/status_line.hpp"
#include "judge/memory_estimate.hpp"
#include "judge/op_report.hpp"
#include "judge/ops/options.hpp"
#include "judge/progress.hpp"

namespace goldshard::cli {
namespace {

namespace fs = std::filesystem;

double coverage_of(const OpVerdict& verdict) {
  const auto judged = static_cast<double>(verdict.outputs.size());
  return judged / (judged + static_cast<double>(verdict.missing.size()));
}

// "differing" and "max_ulps" are distances from the reference's bits. "beyond_allowance" counts the
// elements whose error exceeds their own tolerance.
Json to_json(const OutputVerdict& output) {
  const Mismatch& found = output.mismatch;
  Json object{{"dtype", to_string(output.dtype)},
              {"elements", output.elements},
              {"differing", output.differing},
              {"max_ulps", output.max_ulps == UINT64_MAX ? Json("inf") : Json(output.max_ulps)},
              {"beyond_allowance", found.outliers},
              {"status", to_string(output.status())},
              {"test", to_string(found.test)},
              {"ratio", json_number(found.ratio)},
              {"resolution", json_number(found.resolution)}};
  if (output.worst && found.worst_error > 0) {
    object["worst"] = {{"index", output.worst->index},
                       {"kernel", json_number(output.worst->kernel)},
                       {"reference", json_number(output.worst->reference)},
                       {"error", json_number(found.worst_error)},
                       {"allowance", json_number(found.worst_tolerance)}};
  }
  if (output.diagnosis) {
    object["cause"] = output.diagnosis->cause;
    object["explanation"] = output.diagnosis->explanation;
  }
  return object;
}

// "unused" lists the input file's tensors that were not read, "missing" the results that the
// kernel's file lacks, and "unknown" that file's tensors that were not judged.
Json to_json(const OpOutcome& outcome) {
  Json object{{"op", outcome.op}, {"ranks", outcome.ranks}, {"unused", outcome.unused}};
  for (const auto& [name, value] : outcome.outputs) {
    object["outputs"][name] = {{"dtype", to_string(value.dtype())}, {"shape", value.shape()}};
  }
  if (outcome.verdict || !outcome.remarks.empty()) object["notes"] = outcome.remarks;
  if (outcome.verdict) {
    object["verdict"] = to_string(outcome.verdict->status());
    object["coverage"] = coverage_of(*outcome.verdict);
    object["gaps"] = outcome.verdict->all_gaps();
    object["missing"] = outcome.verdict->missing;
    object["unknown"] = outcome.verdict->unknown;
    for (const OutputVerdict& output : outcome.verdict->outputs) {
      object["compared"][output.name] = to_json(output);
    }
  }
  return object;
}

class OpCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"op", "Compute one op exactly on your tensors, or judge your kernel's result for it",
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
    flags.path("--against", "FILE", against_,
               "Judge your kernel's results, which this safetensors file holds");
    declare_op_settings(flags, settings_);
    memory_.declare(flags);
    flags.toggle("--json", json_, "Print one JSON object instead of text");
  }

  [[nodiscard]] Paths paths() const override {
    return {{{"--in", in_}, {"--against", against_}}, {{"--out", out_}}};
  }

  Exit run(const Flags& flags) override {
    const Op op = find_op(name_, settings_);
    check_options_apply(op, flags);
    if (out_.empty() && against_.empty()) refuse("give --out FILE, --against FILE or both");
    const SafetensorsReader file(in_);
    memory_.require(
        estimate_op(op, file.source(), settings_, against_.empty() ? OpWork::run : OpWork::judge),
        op.name, "use smaller inputs");
    std::optional<TensorSource> kernel;
    if (!against_.empty()) kernel = SafetensorsReader(against_).source();
    std::optional<SafetensorsWriter> writer;
    if (!out_.empty()) writer.emplace(out_);

    StatusLine status;
    const Progress progress(std::bind_front(&StatusLine::count_if_due, &status));
    const OpOutcome outcome = outcome_of(op, file.source(), settings_, kernel);
    status.show("");
    if (writer) {
      for (const auto& [name, value] : outcome.outputs) writer->add(name, value);
      writer->commit();
    }
    if (json_) {
      print_json(to_json(outcome));
    } else {
      std::cout << report(outcome);
    }
    return !outcome.verdict || outcome.verdict->status() == Status::pass ? Exit::success
                                                                         : Exit::disagreement;
  }

 private:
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
