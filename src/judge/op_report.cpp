#include "judge/op_report.hpp"

#include "core/table.hpp"
#include "core/text.hpp"
#include "judge/diagnosis/causes.hpp"
#include "judge/statistics/resolution.hpp"

namespace goldshard {
namespace {

std::string mention(const char* what, const std::vector<std::string>& names, auto show) {
  return names.empty() ? "" : text(what, ": ", listed(names, show, most_listed), "\n");
}

// A NaN is no number of steps from anything.
double ulps_of(const OutputVerdict& output) {
  return output.max_ulps == UINT64_MAX ? HUGE_VAL : static_cast<double>(output.max_ulps);
}

std::string failure_of(const OutputVerdict& output, const Diagnosis& diagnosis) {
  const Mismatch& found = output.mismatch;
  std::string out = text("FAIL: rounding does not explain ", output.name, " (", diagnosis.cause,
                         ").\n  ", diagnosis.explanation, "\n");
  if (const std::string figures = describe(found); !figures.empty())
    out += text("  ", figures, "\n");
  if (!output.worst) return out;
  return text(out, "  The worst element, at ", output.worst->index, ", is ", output.worst->kernel,
              " instead of ", output.worst->reference, ".\n");
}

// "attn_mask" was meant as the mask, and without it the op would compute something else.
void refuse_misnamed_inputs(const Op& op, const OpCall& call, const std::string& source,
                            const std::vector<std::string>& unused) {
  for (const std::string& name : unused) {
    for (const OpInput& input : op.inputs) {
      if (call.has(input.name) || name.find(input.name) == std::string::npos) continue;
      refuse(source, ": ", excerpt(name), " would not be used. If it is ", op.name, "'s ",
             input.name, ", name it so, and otherwise leave it out");
    }
  }
}

bool passes_in_parts(const OpOutcome& outcome, const Op& op, OpCall call,
                     const TensorSource& kernel) {
  if (!op.name.ends_with("matmul") || call.ranks > 1 || call.dtype == DType::f32) return false;
  call.ranks = 2;
  return judge(op, call, outcome.outputs, kernel).status() == Status::pass;
}

}  // namespace

OpOutcome outcome_of(const Op& op, const TensorSource& inputs, const OpSettings& settings,
                     const std::optional<TensorSource>& kernel) {
  const OpCall call = read_call(op, inputs, settings);
  OpOutcome outcome{op.name, call.ranks, {}, names_in(inputs.shapes)};
  std::erase_if(outcome.unused, [&](const std::string& name) { return call.has(name); });
  refuse_misnamed_inputs(op, call, inputs.name, outcome.unused);
  outcome.outputs = run_op(op, call);
  if (!kernel) {
    if (op.remarks != nullptr) outcome.remarks = op.remarks(call, outcome.outputs, {});
    return outcome;
  }
  const OpVerdict& verdict = outcome.verdict.emplace(judge(op, call, outcome.outputs, *kernel));
  outcome.remarks = verdict.remarks;
  if (verdict.status() == Status::fail && passes_in_parts(outcome, op, call, *kernel)) {
    outcome.remarks.emplace_back(
        "If the kernel rounds parts of a sum, as cuBLAS may when it splits K, or autograd for each "
        "batch, give --ranks 2. It then passes.");
  }
  return outcome;
}

std::string report(const OpVerdict& verdict, const std::vector<std::string>& notes) {
  std::vector<Row> rows{{"tensor", "dtype", "elements", "differing", "most ulps", "test",
                         "error/tolerance", "resolution"}};
  std::string failures;
  for (const OutputVerdict& output : verdict.outputs) {
    const Mismatch& found = output.mismatch;
    if (output.diagnosis) failures += failure_of(output, *output.diagnosis);
    if (output.diagnosis && output.elements == 0) continue;
    rows.push_back({output.name, to_string(output.dtype), with_commas(output.elements),
                    with_commas(output.differing), fixed(ulps_of(output), 0), to_string(found.test),
                    brief(found.ratio), as_share(found.resolution)});
  }
  std::string out = rows.size() > 1 ? table(rows, "llrrrlrr") + "\n" : "";
  out += mention("Not among the kernel's results", verdict.missing, std::identity());
  out += mention("Among the kernel's results, but not judged", verdict.unknown, excerpt);
  for (const std::string& note : notes) out += note + "\n";
  const Status status = verdict.status();
  if (status == Status::fail) return out + failures;
  if (status == Status::inconclusive) return out + inconclusive_line(verdict.all_gaps()) + "\n";
  out += "PASS: rounding explains every difference. " + what_a_pass_shows(verdict.mismatches());
  if (!verdict.missing.empty()) {
    out += text(" Only ", verdict.outputs.size(), " of the op's ",
                verdict.outputs.size() + verdict.missing.size(), " results could be judged.");
  }
  return out + "\n";
}

Verdict summary(const OpVerdict& verdict, std::string words) {
  Verdict out{.report = std::move(words), .status = verdict.status()};
  for (const OutputVerdict& output : verdict.outputs) {
    const Mismatch& found = output.mismatch;
    const Diagnosis diagnosis = output.diagnosis.value_or(Diagnosis());
    out.tensors.push_back({output.name, output.status() == Status::pass, to_string(found.test),
                           found.ratio, found.resolution, diagnosis.cause, diagnosis.explanation,
                           output.status()});
  }
  return out;
}

std::string report(const OpOutcome& outcome) {
  std::vector<std::string> results;
  for (const auto& [name, value] : outcome.outputs)
    results.push_back(text(name, " ", describe(value)));
  std::string out =
      text(outcome.op, outcome.ranks == 1 ? "" : text(" on ", outcome.ranks, " ranks"), " gives ",
           listed(results, {}, most_listed), ".\n");
  out += mention("Not used", outcome.unused, excerpt);
  if (outcome.verdict) return out + "\n" + report(*outcome.verdict, outcome.remarks);
  for (const std::string& remark : outcome.remarks) out += remark + "\n";
  return out;
}

}  // namespace goldshard
