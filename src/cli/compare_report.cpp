#include "cli/compare_report.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "judge/statistics/resolution.hpp"

namespace goldshard::cli {
namespace {

template <class Test>
std::vector<Judgement> those(const Comparison& result, Test test) {
  std::vector<Judgement> chosen;
  std::copy_if(result.tensors.begin(), result.tensors.end(), std::back_inserter(chosen), test);
  return chosen;
}

std::vector<Judgement> failures(const Comparison& result) {
  return those(result, [](const Judgement& each) { return each.mismatch.fails(); });
}

bool are_alike(const FailedTensor& a, const FailedTensor& b) {
  return a.cause == b.cause && a.claim == b.claim;
}

Paragraph finding_of(const FailedTensor& failure, const std::vector<FailedTensor>& all) {
  const auto& [name, rank, found, weak] = failure.judgement;
  std::vector<std::string> lines{text(&failure == all.data() ? "First" : "Another", " mismatch: ",
                                      name, " on rank ", rank, " (", failure.cause, ")"),
                                 failure.explanation};
  if (const std::string figures = describe(found); !figures.empty()) lines.push_back(figures);
  if (!failure.example.empty()) lines.push_back(text("Where it is worst, ", failure.example, "."));
  std::vector<std::string> alike;
  std::vector<std::string> followers;
  for (const FailedTensor& other : all) {
    if (are_alike(other, failure) && &other != &failure) alike.push_back(other.judgement.name);
    if (other.follows == name || std::count(alike.begin(), alike.end(), other.follows) > 0)
      followers.push_back(other.judgement.name);
  }
  const char* also =
      failure.cause == cause::unknown ? "Also unexplained: " : "With the same cause: ";
  if (!alike.empty()) lines.push_back(text(also, listed(alike), "."));
  if (!followers.empty())
    lines.push_back(text("Failing only as a consequence: ", listed(followers), "."));
  return {&failure, lines};
}

std::vector<Paragraph> findings_of(const std::vector<FailedTensor>& all) {
  std::vector<Paragraph> findings;
  for (const FailedTensor& failure : all) {
    const auto is_told = [&](const Paragraph& told) { return are_alike(*told.failure, failure); };
    if (failure.follows.empty() && findings.size() < most_listed &&
        std::none_of(findings.begin(), findings.end(), is_told))
      findings.push_back(finding_of(failure, all));
  }
  return findings;
}

double coverage_of(const Comparison& result) {
  return static_cast<double>(result.tensors.size()) /
         static_cast<double>(result.manifest.tensors.size());
}

std::vector<std::string> caveats_of(const Comparison& result) {
  std::vector<std::string> lines;
  const auto mention = [&](const char* what, const auto& items, auto show) {
    if (!items.empty()) lines.push_back(text(what, " (", items.size(), "): ", listed(items, show)));
  };
  mention("Ranks without a file", result.missing_ranks, std::identity());
  mention("Not in the dump", result.missing, std::identity());
  mention("Only partly in the dump", result.incomplete, std::identity());
  mention("Not in the golden folder", result.unknown, excerpt);
  const auto weak = those(result, [](const Judgement& each) { return each.weak; });
  if (!weak.empty()) {
    lines.push_back(text("The verdict is weaker on ", weak.size(),
                         " of the tensors: layers before ",
                         "them were not dumped, so their tolerance includes simulated noise."));
  }
  for (const std::string& note : result.notes) lines.push_back(printable(note));
  return lines;
}

// A pass must not look like more than it is.
std::string limits_of(const Comparison& result) {
  std::vector<Mismatch> mismatches;
  for (const Judgement& each : result.tensors) mismatches.push_back(each.mismatch);
  std::string out = result.exact ? "" : " " + what_a_pass_shows(mismatches);
  out += text(" The coverage is ", std::floor(100 * coverage_of(result)), "%");
  if (!result.missing.empty()) {
    out += text(": only ", with_commas(std::ssize(result.tensors)), " of the folder's ",
                with_commas(std::ssize(result.manifest.tensors)), " tensors could be judged");
  }
  out += ".";
  if (!result.missing_ranks.empty())
    out += text(" The dump lacks ", result.missing_ranks.size(), " of the ranks.");
  if (!result.incomplete.empty())
    out += text(" The dump has only a part of ", with_commas(std::ssize(result.incomplete)), ".");
  return out;
}

std::string table_of(std::vector<Judgement> tensors) {
  tensors.resize(std::min(tensors.size(), most_listed));
  std::vector<Row> rows{{"tensor", "rank", "test", "error", "tolerance", "ratio", "resolution"}};
  for (const auto& [name, rank, found, weak] : tensors) {
    rows.push_back({name, text(rank), to_string(found.test), brief(found.error),
                    brief(found.tolerance), brief(found.ratio), as_share(found.resolution)});
  }
  return table(rows, "lrlrrrr");
}

Json to_json(const Judgement& judgement) {
  const Mismatch& found = judgement.mismatch;
  return {{"tensor", judgement.name},
          {"rank", judgement.rank},
          {"status", to_string(found.status())},
          {"test", to_string(found.test)},
          {"error", json_number(found.error)},
          {"tolerance", json_number(found.tolerance)},
          {"ratio", json_number(found.ratio)},
          {"resolution", json_number(found.resolution)},
          {"weak", judgement.weak}};
}

}  // namespace

CompareSummary summarize(const Comparison& result) {
  const Manifest& manifest = result.manifest;
  const std::string count = with_commas(std::ssize(result.tensors));
  const std::string how = result.exact ? "bit for bit" : "to within rounding";
  const std::size_t failed = failures(result).size();
  const std::string agreeing = count == "1" ? "the tensor agrees " : text("all ", count, " agree ");
  return {text("Step ", manifest.steps, " in ", manifest.recipe.precision(), " (",
               to_string(manifest.layout), "): compared ", count, " of ",
               with_commas(std::ssize(manifest.tensors)), " tensors."),
          result.status() == Status::pass ? text("PASS: ", agreeing, how, ".", limits_of(result))
          : result.failures.empty()       ? inconclusive_line(result.gaps)
          : failed == 0                   ? "FAIL: the dump is incomplete."
                        : text("FAIL: ", failed, " of ", count, failed == 1 ? " does" : " do",
                               " not agree ", how, "."),
          findings_of(result.failures), caveats_of(result)};
}

std::string report(const Comparison& result) {
  const CompareSummary summary = summarize(result);
  std::string out = summary.run + "\n";
  for (const std::string& line : summary.caveats) out += line + "\n";
  std::vector<Judgement> shown = failures(result);
  if (shown.empty()) {
    shown = those(result, [](const Judgement& each) { return each.mismatch.ratio > 0; });
    std::stable_sort(shown.begin(), shown.end(), [](const Judgement& a, const Judgement& b) {
      return a.mismatch.ratio > b.mismatch.ratio;
    });
    shown.resize(std::min<std::size_t>(shown.size(), 3));
    if (!shown.empty()) out += "\nClosest to their tolerance:\n" + table_of(shown);
  } else {
    out += "\nThe first to fail, in execution order:\n" + table_of(shown);
  }
  for (const auto& [failure, lines] : summary.findings) {
    for (const std::string& line : lines)
      out += text(&line == lines.data() ? "\n" : "  ", line, "\n");
  }
  return text(out, "\n", summary.verdict, "\n");
}

void print_json(const Comparison& result) {
  Json object{{"verdict", to_string(result.status())}, {"compared", result.tensors.size()}};
  object["failures"] = Json::array();
  for (const FailedTensor& failure : result.failures) {
    Json entry = to_json(failure.judgement);
    if (failure.follows.empty()) {
      entry["cause"] = failure.cause;
      entry["explanation"] = failure.explanation;
    } else {
      entry["follows"] = failure.follows;
    }
    object["failures"].push_back(entry);
  }
  if (!result.failures.empty()) object["first"] = object["failures"][0];
  object["missing"] = result.missing;
  object["incomplete"] = result.incomplete;
  object["missing_ranks"] = result.missing_ranks;
  object["unknown"] = result.unknown;
  object["coverage"] = coverage_of(result);
  object["notes"] = result.notes;
  object["gaps"] = result.gaps;
  object["report"] = report(result);
  for (const Judgement& judgement : result.tensors) object["tensors"].push_back(to_json(judgement));
  print_json(object);
}

}  // namespace goldshard::cli
