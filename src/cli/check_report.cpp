#include "cli/check_report.hpp"

#include <algorithm>

#include "cli/terminal.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

std::string describe(const FirstDifference& first) {
  std::string where = text("The first difference is in step ", first.step, ", in ", first.tensor);
  if (!first.problem.empty()) return text(where, ": ", first.problem, ".\n");
  return text(where, ",\non rank ", first.rank, " at ", first.index, ": dense has ",
              static_cast<float>(first.dense), " and sharded has ",
              static_cast<float>(first.sharded), ", ", first.ulps,
              first.ulps == 1 ? " ulp" : " ulps", " of ", first.dtype, " apart.\n");
}

std::string losses(const CheckResult& result) {
  constexpr std::size_t most = 6;
  const std::size_t count = result.losses.size();
  std::string out = "Loss by step:";
  for (std::size_t i = 0; i < count; ++i) {
    if (i < most / 2 || count - i <= most / 2) out += " " + fixed(result.losses[i], 6);
    if (i == most / 2 && count > most) out += " ...";
  }
  return out + "\n";
}

// The largest of each figure over the ranks.
RankUsage busiest(const CheckResult& result) {
  RankUsage most;
  for (const RankUsage& rank : result.ranks) {
    for (const auto field :
         {&RankUsage::parameter_bytes, &RankUsage::optimizer_bytes, &RankUsage::matmul_flops,
          &RankUsage::sent_bytes, &RankUsage::peak_bytes}) {
      most.*field = std::max(most.*field, rank.*field);
    }
  }
  return most;
}

Row sweep_row(const CheckResult& result) {
  const RankUsage most = busiest(result);
  return {to_string(result.layout),
          text(result.layout.ranks()),
          percent(most.parameter_bytes, result.dense.parameter_bytes),
          percent(most.matmul_flops, result.dense.matmul_flops),
          with_commas(result.comparison.differing),
          result.comparison.sharded_digest.hex()};
}

Row usage_row(const std::string& name, const RankUsage& usage, double seconds,
              const Digest& digest) {
  return {name,
          in_bytes(usage.parameter_bytes),
          in_bytes(usage.optimizer_bytes),
          in_bytes(usage.peak_bytes),
          fixed(static_cast<double>(usage.matmul_flops) / 1e9, 2),
          in_bytes(usage.sent_bytes),
          fixed(seconds, 2),
          digest.hex()};
}

std::string scope(const TraceComparison& comparison) {
  return text(with_commas(comparison.elements), " values in ", with_commas(comparison.tensors),
              " tensors");
}

std::string inconclusive(const CheckResult& result) {
  return text("INCONCLUSIVE: no bit differs, but ", result.gap, ".\n");
}

constexpr const char* what_is_compared = "(activations, gradients, optimizer state and weights)";

}  // namespace

const CheckResult& Sweep::worst() const {
  return *std::max_element(layouts.begin(), layouts.end(),
                           [](const auto& a, const auto& b) { return a.status() < b.status(); });
}

std::string report(const CheckResult& result) {
  const TraceComparison& comparison = result.comparison;
  std::string out = text("Dense against ", to_string(result.layout), ":\n\n");
  out += table({{"", "weights", "optimizer", "peak", "GFLOP", "sent", "seconds", "digest"},
                usage_row("dense", result.dense, result.dense_seconds, comparison.dense_digest),
                usage_row(text("busiest of ", result.layout.ranks()), busiest(result),
                          result.sharded_seconds, comparison.sharded_digest)},
               "lrrrrrrl");
  out += "\n" + losses(result);
  if (result.status() == Status::inconclusive) return out + inconclusive(result);
  if (!comparison.first)
    return text(out, "IDENTICAL: not a bit differs among ", scope(comparison), "\n",
                what_is_compared, ".\n");
  return text(out, "DIFFERENT: ", with_commas(comparison.differing), " of ", scope(comparison),
              " differ.\n", describe(*comparison.first));
}

std::string report(const Sweep& sweep) {
  const CheckResult& any = sweep.layouts.front();
  std::vector<Row> rows{{"layout", "ranks", "weights/rank", "flops/rank", "differing", "digest"},
                        {"dense", "1", "100%", "100%", "", any.comparison.dense_digest.hex()}};
  for (const CheckResult& result : sweep.layouts) rows.push_back(sweep_row(result));
  if (sweep.contrast) rows.push_back(sweep_row(*sweep.contrast));

  std::string out = text("Each layout is compared with the dense run on ", scope(any.comparison),
                         "\n", what_is_compared, ".\n\n", table(rows, "lrrrrl"), "\n", losses(any));
  const CheckResult& worst = sweep.worst();
  if (const auto& first = worst.comparison.first)
    return text(out, "DIFFERENT at ", to_string(worst.layout), ".\n", describe(*first));
  if (worst.status() == Status::inconclusive) return out + inconclusive(worst);
  out += "IDENTICAL: with exact sums, every layout has the dense run's bits.\n";
  if (!sweep.contrast) return out;
  const TraceComparison& contrast = sweep.contrast->comparison;
  return text(out, "For contrast, the last row adds across ranks as real systems do: ",
              percent(contrast.differing, contrast.elements), " of its values differ.\n");
}

}  // namespace goldshard::cli
