#include "kernels/op_report.hpp"

#include <algorithm>

#include "core/table.hpp"
#include "core/text.hpp"
#include "judge/causes.hpp"
#include "judge/resolution.hpp"

namespace goldshard {
namespace {

std::string mention(const char* what, const std::vector<std::string>& names) {
  return names.empty() ? "" : text(what, ": ", listed(names, excerpt, most_listed), "\n");
}

// A NaN is no number of steps from anything.
double ulps_of(const OutputVerdict& output) {
  return output.max_ulps == UINT64_MAX ? HUGE_VAL : static_cast<double>(output.max_ulps);
}

std::string failure_of(const OutputVerdict& output, const Diagnosis& diagnosis) {
  const Departure& found = output.departure;
  std::string out = text("FAIL: rounding does not explain ", output.name, " (", diagnosis.cause,
                         ").\n  ", diagnosis.explanation, "\n");
  if (const std::string figures = describe(found); !figures.empty())
    out += text("  ", figures, "\n");
  return text(out, "  The worst element, at ", output.worst.index, ", is ", output.worst.kernel,
              " instead of ", output.worst.reference, ".\n");
}

std::vector<std::string> showing_nothing(const OpVerdict& verdict) {
  std::vector<std::string> names;
  for (const OutputVerdict& output : verdict.outputs) {
    if (output.departure.shows_nothing()) names.push_back(output.name);
  }
  return names;
}

}  // namespace

OpOutcome outcome_of(const Op& op, const TensorSource& inputs, const OpSettings& settings,
                     const std::optional<TensorSource>& kernel) {
  const OpCall call = read_call(op, inputs, settings);
  OpOutcome outcome{op.name, call.ranks, run_op(op, call), names_in(inputs.shapes), op.advice};
  std::erase_if(outcome.unused, [&](const std::string& name) { return call.has(name); });
  for (const OpInput& input : op.inputs) {
    if (!call.has(input.name)) outcome.absent.push_back(input.name);
  }
  if (kernel) outcome.verdict = judge(op, call, outcome.outputs, *kernel);
  if (!kernel && op.remarks != nullptr) outcome.remarks = op.remarks(call, outcome.outputs, {});
  return outcome;
}

std::vector<std::string> notes_of(const OpOutcome& outcome, const OpVerdict& verdict) {
  std::vector<std::string> notes = verdict.remarks;
  if (const auto names = showing_nothing(verdict); !names.empty()) {
    notes.push_back(text("Nothing was shown about ", listed(names, {}, most_listed),
                         ": on these inputs, rounding could explain even zeros. To show more, use ",
                         outcome.advice, "."));
  }
  const auto may_be_parts = [](const OutputVerdict& output) {
    return output.dtype != DType::f32 && output.diagnosis &&
           (output.diagnosis->cause == cause::unknown ||
            output.diagnosis->cause == cause::narrow_accumulator);
  };
  if (outcome.op.ends_with("matmul") && outcome.ranks == 1 &&
      std::any_of(verdict.outputs.begin(), verdict.outputs.end(), may_be_parts)) {
    notes.emplace_back(
        "If the kernel rounds parts of a sum, as cuBLAS may when it splits K, or autograd for each "
        "batch, give --ranks 2.");
  }
  for (const std::string& name : outcome.unused) {
    for (const std::string& input : outcome.absent) {
      if (name.find(input) == std::string::npos) continue;
      notes.push_back(text("The verdict ignores ", excerpt(name), ". If it is the op's ", input,
                           ", name it so."));
    }
  }
  return notes;
}

std::string report(const OpVerdict& verdict, const std::vector<std::string>& notes) {
  std::vector<Row> rows{{"tensor", "dtype", "elements", "differing", "most ulps", "test",
                         "error/allowance", "resolution"}};
  std::string failures;
  std::vector<Departure> departures;
  for (const OutputVerdict& output : verdict.outputs) {
    const Departure& found = departures.emplace_back(output.departure);
    rows.push_back({output.name, to_string(output.dtype), with_commas(output.elements),
                    with_commas(output.differing), fixed(ulps_of(output), 0), to_string(found.test),
                    brief(found.ratio), as_share(found.resolution)});
    if (output.diagnosis) failures += failure_of(output, *output.diagnosis);
  }
  std::string out = table(rows, "llrrrlrr") + "\n";
  std::string pass = "PASS: rounding explains every difference. " + what_a_pass_shows(departures);
  if (!verdict.missing.empty()) {
    out += text("Not among the kernel's results: ", listed(verdict.missing, {}, most_listed), "\n");
    pass += text(" Only ", verdict.outputs.size(), " of the op's ",
                 verdict.outputs.size() + verdict.missing.size(), " results could be judged.");
  }
  out += mention("Among the kernel's results, but not judged", verdict.unknown);
  for (const std::string& note : notes) out += note + "\n";
  return out + (verdict.passes() ? pass + "\n" : failures);
}

Verdict summary(const OpVerdict& verdict, std::string words) {
  Verdict out{.report = std::move(words)};
  for (const OutputVerdict& output : verdict.outputs) {
    const Departure& found = output.departure;
    const Diagnosis diagnosis = output.diagnosis.value_or(Diagnosis());
    out.tensors.push_back({output.name, !found.fails(), to_string(found.test), found.ratio,
                           found.resolution, diagnosis.cause, diagnosis.explanation});
  }
  return out;
}

std::string report(const OpOutcome& outcome) {
  std::vector<std::string> results;
  for (const auto& [name, value] : outcome.outputs)
    results.push_back(text(name, " ", describe(value)));
  std::string out = text(outcome.op, " on ", outcome.ranks, outcome.ranks == 1 ? " rank" : " ranks",
                         " gives ", listed(results, {}, most_listed), ".\n");
  out += mention("Not used", outcome.unused);
  for (const std::string& remark : outcome.remarks) out += remark + "\n";
  if (!outcome.verdict) return out;
  return out + "\n" + report(*outcome.verdict, notes_of(outcome, *outcome.verdict));
}

}  // namespace goldshard
