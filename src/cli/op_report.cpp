#include "cli/op_report.hpp"

#include <sstream>

#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/text_file.hpp"
#include "verify/names.hpp"

namespace goldshard::cli {
namespace {

constexpr std::size_t most_listed = 8;

std::string mention(const char* what, const std::vector<std::string>& names) {
  return names.empty() ? "" : text(what, ": ", listed(names, excerpt, most_listed), "\n");
}

std::string roughly(double value) {
  std::ostringstream out;
  out.precision(3);
  out << value;
  return out.str();
}

// A NaN is no number of steps from anything.
double ulps_of(const OutputVerdict& output) {
  return output.max_ulps == UINT64_MAX ? HUGE_VAL : static_cast<double>(output.max_ulps);
}

std::string report(const OpVerdict& verdict) {
  std::vector<Row> rows{
      {"tensor", "dtype", "elements", "differing", "most ulps", "error/allowance"}};
  std::string failures;
  for (const OutputVerdict& output : verdict.outputs) {
    const WorstElement& worst = output.worst;
    rows.push_back({output.name, to_string(output.dtype), with_commas(output.elements),
                    with_commas(output.differing), fixed(ulps_of(output), 0),
                    roughly(worst.ratio())});
    if (output.beyond_allowance == 0) continue;
    failures += text("FAIL: rounding does not explain ", with_commas(output.beyond_allowance),
                     " of ", output.name, "'s elements. The worst, at ", worst.index, ", is ",
                     worst.kernel, " instead of ", worst.reference, ", where ",
                     roughly(worst.allowance), " is allowed.\n");
  }
  std::string out = "\n" + table(rows, "llrrrr") + "\n";
  std::string pass = "PASS: rounding explains every difference.";
  if (!verdict.missing.empty()) {
    out += text("Not in the kernel's file: ", listed(verdict.missing, {}, most_listed), "\n");
    pass += text(" Only ", verdict.outputs.size(), " of the op's ",
                 verdict.outputs.size() + verdict.missing.size(), " results could be judged.");
  }
  out += mention("In the kernel's file, but not judged", verdict.unknown);
  return out + (verdict.passes() ? pass + "\n" : failures);
}

Json to_json(const OutputVerdict& output) {
  const WorstElement& worst = output.worst;
  Json object{{"dtype", to_string(output.dtype)},
              {"elements", output.elements},
              {"differing", output.differing},
              {"max_ulps", output.max_ulps == UINT64_MAX ? Json("inf") : Json(output.max_ulps)},
              {"beyond_allowance", output.beyond_allowance},
              {"ratio", json_number(worst.ratio())}};
  if (worst.error > 0) {
    object["worst"] = {{"index", worst.index},
                       {"kernel", json_number(worst.kernel)},
                       {"reference", json_number(worst.reference)},
                       {"error", json_number(worst.error)},
                       {"allowance", json_number(worst.allowance)}};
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
  if (!outcome.verdict) return out;
  out += report(*outcome.verdict);
  if (!outcome.verdict->passes() && outcome.op.ends_with("matmul") && outcome.ranks == 1 &&
      outcome.verdict->outputs[0].dtype != DType::f32) {
    out += "If the kernel splits K and rounds the parts, as cuBLAS may, give --ranks 2.\n";
  }
  return out;
}

void print_json(const OpOutcome& outcome) {
  Json object{{"op", outcome.op}, {"ranks", outcome.ranks}, {"unused", outcome.unused}};
  for (const auto& [name, value] : outcome.outputs) {
    object["outputs"][name] = {{"dtype", to_string(value.dtype())}, {"shape", value.shape()}};
  }
  if (outcome.verdict) {
    object["verdict"] = outcome.verdict->passes() ? "pass" : "fail";
    object["missing"] = outcome.verdict->missing;
    object["unknown"] = outcome.verdict->unknown;
    for (const OutputVerdict& output : outcome.verdict->outputs) {
      object["compared"][output.name] = to_json(output);
    }
  }
  print_json(object);
}

}  // namespace goldshard::cli
