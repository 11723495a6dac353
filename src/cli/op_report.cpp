#include "cli/op_report.hpp"

#include <algorithm>
#include "cli/json_output.hpp"
#include "cli/resolution.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/text_file.hpp"
#include "judge/causes.hpp"
#include "verify/names.hpp"

namespace goldshard::cli {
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

std::vector<std::string> notes_of(const OpOutcome& outcome, const OpVerdict& verdict) {
  std::vector<std::string> notes;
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

double coverage_of(const OpVerdict& verdict) {
  const auto judged = static_cast<double>(verdict.outputs.size());
  return judged / (judged + static_cast<double>(verdict.missing.size()));
}

std::string report(const OpOutcome& outcome, const OpVerdict& verdict) {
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
  std::string out = "\n" + table(rows, "llrrrlrr") + "\n";
  std::string pass = "PASS: rounding explains every difference. " + what_a_pass_shows(departures);
  if (!verdict.missing.empty()) {
    out += text("Not in the kernel's file: ", listed(verdict.missing, {}, most_listed), "\n");
    pass += text(" Only ", verdict.outputs.size(), " of the op's ",
                 verdict.outputs.size() + verdict.missing.size(), " results could be judged.");
  }
  out += mention("In the kernel's file, but not judged", verdict.unknown);
  for (const std::string& note : notes_of(outcome, verdict)) out += note + "\n";
  return out + (verdict.passes() ? pass + "\n" : failures);
}

Json to_json(const OutputVerdict& output) {
  const Departure& found = output.departure;
  Json object{{"dtype", to_string(output.dtype)},
              {"elements", output.elements},
              {"differing", output.differing},
              {"max_ulps", output.max_ulps == UINT64_MAX ? Json("inf") : Json(output.max_ulps)},
              {"beyond_allowance", found.outliers},
              {"test", to_string(found.test)},
              {"ratio", json_number(found.ratio)},
              {"resolution", json_number(found.resolution)}};
  if (found.worst_error > 0) {
    object["worst"] = {{"index", output.worst.index},
                       {"kernel", json_number(output.worst.kernel)},
                       {"reference", json_number(output.worst.reference)},
                       {"error", json_number(found.worst_error)},
                       {"allowance", json_number(found.worst_tolerance)}};
  }
  if (output.diagnosis) {
    object["cause"] = output.diagnosis->cause;
    object["explanation"] = output.diagnosis->explanation;
  }
  return object;
}

}  // namespace

std::string report(const OpOutcome& outcome) {
  std::vector<std::string> results;
  for (const auto& [name, value] : outcome.outputs)
    results.push_back(text(name, " ", describe(value)));
  std::string out = text(outcome.op, " on ", outcome.ranks, outcome.ranks == 1 ? " rank" : " ranks",
                         " gives ", listed(results, {}, most_listed), ".\n");
  out += mention("Not used", outcome.unused);
  return outcome.verdict ? out + report(outcome, *outcome.verdict) : out;
}

void print_json(const OpOutcome& outcome) {
  Json object{{"op", outcome.op}, {"ranks", outcome.ranks}, {"unused", outcome.unused}};
  for (const auto& [name, value] : outcome.outputs) {
    object["outputs"][name] = {{"dtype", to_string(value.dtype())}, {"shape", value.shape()}};
  }
  if (outcome.verdict) {
    object["verdict"] = outcome.verdict->passes() ? "pass" : "fail";
    object["coverage"] = coverage_of(*outcome.verdict);
    object["notes"] = notes_of(outcome, *outcome.verdict);
    object["missing"] = outcome.verdict->missing;
    object["unknown"] = outcome.verdict->unknown;
    for (const OutputVerdict& output : outcome.verdict->outputs) {
      object["compared"][output.name] = to_json(output);
    }
  }
  print_json(object);
}

}  // namespace goldshard::cli
