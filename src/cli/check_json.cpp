#include "cli/check_report.hpp"
#include "cli/json_output.hpp"
#include "train/option_table.hpp"

namespace goldshard::cli {
namespace {

Json to_json(const RankUsage& usage) {
  return {{"parameter_bytes", usage.parameter_bytes}, {"optimizer_bytes", usage.optimizer_bytes},
          {"matmul_flops", usage.matmul_flops},       {"sent_bytes", usage.sent_bytes},
          {"exchanged_bytes", usage.exchanged_bytes}, {"peak_bytes", usage.peak_bytes}};
}

Json to_json(const FirstDifference& first) {
  Json object{{"step", first.step}, {"tensor", first.tensor}, {"rank", first.rank}};
  if (first.problem.empty()) {
    object.update({{"index", first.index},
                   {"dense", json_number(first.dense)},
                   {"sharded", json_number(first.sharded)},
                   {"ulps", first.ulps}});
  } else {
    object["problem"] = first.problem;
  }
  return object;
}

Json verdict_of(const CheckResult& result) {
  Json object{{"verdict", to_string(result.status())}, {"identical", result.identical()}};
  if (result.status() == Status::inconclusive) object["reason"] = result.gap;
  return object;
}

Json to_json(const CheckResult& result) {
  const TraceComparison& comparison = result.comparison;
  Json object = verdict_of(result);
  object.update(
      {{"layout", layout_json(result.layout)},
       {"tensors", comparison.tensors},
       {"elements", comparison.elements},
       {"differing", comparison.differing},
       {"digest",
        {{"dense", comparison.dense_digest.hex()}, {"sharded", comparison.sharded_digest.hex()}}},
       {"loss", json_numbers(result.losses)},
       {"seconds", {{"dense", result.dense_seconds}, {"sharded", result.sharded_seconds}}},
       {"dense", to_json(result.dense)}});
  for (const RankUsage& rank : result.ranks) object["ranks"].push_back(to_json(rank));
  if (comparison.first) object["first"] = to_json(*comparison.first);
  return object;
}

}  // namespace

void print_json(const CheckResult& result) {
  print_json(to_json(result));
}

void print_json(const Sweep& sweep) {
  Json object = verdict_of(sweep.worst());
  for (const CheckResult& result : sweep.layouts) object["layouts"].push_back(to_json(result));
  if (sweep.contrast) object["contrast"] = to_json(*sweep.contrast);
  print_json(object);
}

}  // namespace goldshard::cli
