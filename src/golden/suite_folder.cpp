#include "golden/suite_folder.hpp"

#include <algorithm>
#include <numbers>
#include <set>

#include "core/text.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"
#include "io/staged_folder.hpp"
#include "judge/cases/op_cases.hpp"
#include "judge/cases/search.hpp"

namespace goldshard {
namespace {

constexpr int suite_format = 1;
constexpr const char* suite_index = "cases.json";
// A tolerance grows with the root of ln 1000n for n elements. So a thousand tensors that are judged
// together need at most this many times that of one. A lone failure within it may be chance.
constexpr double chance_ratio = std::numbers::sqrt2;

void write_tensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  std::filesystem::create_directories(path.parent_path());
  write_safetensors(path, tensors);
}

NamedTensors read_tensors(const std::filesystem::path& path) {
  const SafetensorsReader file(path);
  NamedTensors tensors;
  for (const std::string& name : file.names()) tensors[name] = file.read(name);
  return tensors;
}

struct ListedCase {
  std::string name;
  std::string line;
  OpOptions options = {};
};

std::vector<ListedCase> read_suite_index(const std::string& op, const std::filesystem::path& path) {
  const Json index = read_json(path);
  std::vector<ListedCase> all;
  try {
    if (index.at("format") != suite_format)
      refuse(path.string(), ": has format ", json_excerpt(index["format"]),
             "; this goldshard reads 1");
    if (index.at("op") != op)
      refuse(path.string(), ": is a suite of ", json_excerpt(index["op"]), ", not of ", op);
    for (const Json& entry : index.at("cases")) {
      ListedCase& own = all.emplace_back(ListedCase{entry.at("name"), entry.at("line")});
      if (own.name.find('/') != std::string::npos)
        refuse(path.string(), ": ", excerpt(own.name), " is no name of a case");
      for (const auto& [name, value] : entry.at("options").items())
        own.options.emplace(name, value.get<std::string>());
    }
  } catch (const Json::exception& error) {
    refuse(path.string(), ": is not the index of a suite: ", error.what());
  }
  return all;
}

}  // namespace

std::int64_t write_suite(const std::string& op, const std::string& choices,
                         const std::filesystem::path& folder) {
  const cases::Space space = cases::space_of(op, choices);
  StagedFolder staged(folder, "suite");
  Json listed = Json::array();
  for (std::int64_t number = 0; number < cases::suite_length(space); ++number) {
    const cases::Case own = space.draw(number);
    const cases::OpCase given = cases::case_of(op, space, own);
    const NamedTensors golden = evaluate_op(op, given.inputs, given.options);
    if (!cases::judge_case(op, given.inputs, {{"out", golden.at("out")}}, given.options)) continue;
    const std::string digits = std::to_string(listed.size());
    const std::string name = std::string(3 - std::min<std::size_t>(digits.size(), 3), '0') + digits;
    Metadata options;
    for (const auto& [key, value] : given.options) options[key] = value.text();
    write_tensors(staged / "inputs" / (name + ".safetensors"), given.inputs);
    write_tensors(staged / "golden" / (name + ".safetensors"), golden);
    listed.push_back(
        {{"name", name}, {"line", space.line(own)}, {"options", options}, {"sizes", given.sizes}});
  }
  if (listed.empty()) refuse(op, ": none of these cases could show anything; choose others");
  const Json index{{"format", suite_format}, {"op", op}, {"cases", listed}};
  write_file(staged / suite_index, index.dump(1) + "\n");
  staged.commit();
  return std::ssize(listed);
}

JudgedSuite judge_suite(const std::string& op, const std::filesystem::path& folder,
                        const std::filesystem::path& results, const Allowed& allowed) {
  const std::vector<ListedCase> all = read_suite_index(op, committed_folder(folder) / suite_index);
  if (!std::filesystem::is_directory(results)) refuse(results.string(), ": is not a folder");
  JudgedSuite suite;
  std::set<std::string> judged;
  std::int64_t smallest = INT64_MAX;
  for (const ListedCase& own : all) {
    const std::string file = own.name + ".safetensors";
    if (!std::filesystem::exists(results / file)) {
      suite.missing.push_back(own.name);
      continue;
    }
    const NamedTensors inputs = read_tensors(committed_folder(folder) / "inputs" / file);
    const NamedTensors theirs = read_tensors(results / file);
    OpOptions options = own.options;
    for (const std::string& cause : allowed) {
      const auto [place, is_first] = options.emplace("allow", cause);
      if (!is_first) place->second = place->second.text() + "," + cause;
    }
    Verdict verdict;
    try {
      if (!theirs.empty()) verdict = cases::judge_case(op, inputs, theirs, options);
    } catch (const InputError& error) {
      refuse("case ", excerpt(own.name), ": ", error.what());
    }
    for (const TensorVerdict& each : verdict.tensors) judged.insert(each.name);
    if (verdict.status != Status::fail) {
      ++(theirs.empty() ? suite.declined : verdict ? suite.passed : suite.uncounted);
      continue;
    }
    std::int64_t elements = 0;
    for (const auto& [name, x] : inputs) elements += x.numel();
    suite.failed.insert(elements < smallest ? suite.failed.begin() : suite.failed.end(), own.name);
    if (elements >= smallest) continue;
    smallest = elements;
    static_cast<Verdict&>(suite) = verdict;
    suite.failing_case = without_controls(own.line);
  }

  if (suite.failed.size() == 1 && cases::worst_ratio(suite) < chance_ratio && all.size() >= 100) {
    ++suite.uncounted;
    suite.failed.clear();
    suite.failing_case.clear();
  }

  const auto names = [](const auto& some) {
    return listed(std::vector(some.begin(), some.end()), without_controls, most_listed);
  };
  if (!suite.failed.empty()) {
    suite.report =
        text(suite.failed.size(), " of ", all.size(), " cases failed: ", names(suite.failed),
             ". The first of these is the smallest:\n  ", suite.failing_case, "\n", suite.report);
    return suite;
  }
  cases::conclude(suite);
  if (!suite.missing.empty()) {
    suite.status = Status::inconclusive;
    suite.report =
        text("INCONCLUSIVE: ", without_controls(results.string()), " has no NAME.safetensors for ",
             suite.missing.size(), " of ", all.size(), " cases: ", names(suite.missing),
             ". A file without tensors declines a case.\n");
  }
  if (!judged.empty()) suite.report += text("Judged: ", names(judged), "\n");
  return suite;
}

}  // namespace goldshard
